"""What a recorder gives the core, and how the core finds recorders."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from tracediff.trace.dtypes import HostTensor
from tracediff.trace.model import Role

ENTRY_POINT_GROUP = "tracediff.recorders"


@dataclass(frozen=True)
class Recorder:
    """The object that an entry point names. It only refers to code, so it imports no framework."""

    hooks: Mapping[str, str]
    """For a module of the framework, the `module:function` that hooks it once it is imported.

    The function takes the Session, and makes all its changes through `session.patches`.
    """
    pretrained: str | None = None
    """The `module:function` that serves `--model`. It takes a PretrainedRun."""


def installed_recorders() -> dict[str, Recorder]:
    return {point.name: point.load() for point in entry_points(group=ENTRY_POINT_GROUP)}


class UnreadableError(Exception):
    """A tensor has no values that could be copied. The message says why."""


class Tensors(ABC):
    """How to handle one framework's tensors."""

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def dtype(self, tensor: Any) -> str:
        """The name of the element type, as NumPy or ml_dtypes spells it."""

    @abstractmethod
    def to_host(self, tensor: Any) -> HostTensor:
        """The tensor's bits, which may share its memory. Raises UnreadableError."""

    @abstractmethod
    def environment(self) -> Mapping[str, Any]:
        """Versions, devices and precision flags, as JSON values."""

    @abstractmethod
    def watch_gradient(self, tensor: Any, receive: Callable[[Any], None]) -> Any:
        """A tensor of equal value whose gradient is passed to `receive`; None if it has none."""

    @abstractmethod
    def random_state(self) -> object:
        """A value that changes whenever the program draws a random number."""

    def defer(self, action: Callable[[Sequence[Any]], None], values: Sequence[Any]) -> bool:
        """While a program is being traced, arrange for `action` to get the values when it runs.

        Otherwise run whatever is still deferred, so that order is kept, and return False.
        """
        return False


class Modules(ABC):
    """How to look inside one library's modules."""

    immutable = False
    """Whether the same model can be a new object at each call."""

    @abstractmethod
    def is_module(self, value: object) -> bool: ...

    @abstractmethod
    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        """The modules directly inside, with their names. A name may be dotted."""

    @abstractmethod
    def weights(self, module: Any) -> Iterable[tuple[str, Any, Role]]:
        """The module's own parameters and buffers."""

    @abstractmethod
    def attributes(self, module: Any) -> Mapping[str, Any]:
        """The module's attributes. The core keeps those that are simple settings."""

    def forward(self, module: Any) -> Callable[..., Any]:
        """The function whose signature names a call's arguments."""
        return type(module).__call__

    def unwrapped(self, module: Any) -> Any:
        """The model inside any wrappers that only compile or distribute it."""
        return module

    def contents(self, value: object) -> Mapping[str, Any]:
        """What an argument or result holds that is no container, such as a cache."""
        return getattr(value, "__dict__", {})

    def is_loss(self, module: Any) -> bool:
        return type(module).__name__.endswith("Loss")

    def precision(self) -> str:
        """The type that the framework is now set to compute in, whatever the tensors' types."""
        return ""

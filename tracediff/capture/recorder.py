"""What a recorder gives the core, and how the core finds recorders."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

from tracediff.capture.calls.describe import named_arguments
from tracediff.capture.objects import attributes_of
from tracediff.capture.tensors.leaves import replace_leaves
from tracediff.capture.tensors.quantized import Quantized
from tracediff.errors import TracediffError
from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.model import Role

ENTRY_POINT_GROUP = "tracediff.recorders"


@dataclass(frozen=True, kw_only=True)
class Recorder:
    """The object that an entry point names. It only refers to code, so it imports no framework."""

    hooks: Mapping[str, str]
    """For a module of the framework, the `module:function` that hooks it once it is imported.

    The function takes the Session, and makes all its changes through `session.patches`.
    """
    children: Mapping[str, str] = field(default_factory=dict)
    """For a module, the `module:function` that says how a spawned process is seen to run a model.

    It returns a class, the name of a method, and a test of that method's positional arguments.
    """
    pretrained: str | None = None
    """The `module:function` that serves `--model`. It takes a PretrainedRun."""
    pretrained_extras: Sequence[str] = ()
    """What `--model` needs installed, unless that is the recorder's own extra and `hf`."""
    pretrained_options: Sequence[str] = ()
    """Which of `layers`, `padded` and `length` that function heeds."""
    extractors: Mapping[str, str] = field(default_factory=dict)
    """For a suffix, the `module:function` that serves `tracediff extract` to such a file.

    It takes an Extract, and returns the files that it wrote.
    """
    native: str | None = None
    """The `module:function` that serves `--exec`.

    It takes the Session and the command's words, and returns the exit status.
    """
    arrays: Mapping[str, str] = field(default_factory=dict)
    """For a module of the framework, the `module:class` that makes a kernel's cases in it."""
    checks: str | None = None
    """The `module:function` that gives `tracediff doctor` a DeviceCheck for each device."""
    how_to_install: str = ""
    """What `tracediff doctor` says if the framework is missing."""
    ranks: Mapping[str, str] = field(default_factory=dict)
    """For a module, the `module:function` that gives this process's rank and the number of ranks.

    It is asked if the module is imported and no launcher has set RANK, and may answer None.
    """
    launchers: Mapping[str, str] = field(default_factory=dict)
    """For a module that starts workers, the `module:function` that runs it and records those.

    It takes the launcher's arguments, and the arguments of `python -m tracediff` that go before
    each worker's script. It returns the exit status.
    """


def installed_recorders() -> dict[str, Recorder]:
    return {point.name: point.load() for point in entry_points(group=ENTRY_POINT_GROUP)}


class UnreadableError(Exception):
    """A tensor has no values that could be copied. The message says why."""


@dataclass(frozen=True)
class InputWatch:
    """Follows the gradients that one call hands to its inputs."""

    stand_ins: Mapping[int, Any] = field(default_factory=dict)
    """By the id of an input, what the call must be given in its place."""
    end: Callable[[Sequence[Any]], None] = lambda _: None
    """It takes the call's results."""


class Tensors(ABC):
    """How to handle one framework's tensors."""

    immutable = False
    """Whether no call can change a tensor that it is given."""

    @abstractmethod
    def is_tensor(self, value: object) -> bool: ...

    @abstractmethod
    def dtype(self, tensor: Any) -> str:
        """The name of the element type, as NumPy or ml_dtypes spells it."""

    @abstractmethod
    def to_host(self, tensor: Any) -> HostTensor:
        """The tensor's bits, which may share its memory. Raises UnreadableError."""

    def as_quantized(self, tensor: Any) -> Quantized | None:
        """The codes and scales of a tensor that the framework keeps quantised."""
        return None

    @abstractmethod
    def environment(self) -> Mapping[str, Any]:
        """Versions, devices and precision flags, as JSON values."""

    @abstractmethod
    def watch_gradient(self, tensor: Any, receive: Callable[[Any], Any]) -> Any:
        """A tensor of equal value whose gradient goes through `receive`; None if it has none."""

    def watch_inputs(
        self, inputs: Sequence[Any], receivers: Sequence[Callable[[Any], Any]]
    ) -> InputWatch:
        """Has each receiver given the part of an input's gradient that comes of the next call."""
        twins = zip(inputs, map(self.watch_gradient, inputs, receivers), strict=True)
        return InputWatch({id(tensor): twin for tensor, twin in twins if twin is not None})

    def substitute(self, tensor: Any, values: Array, where: Array | None) -> Any:
        """`values`, in the tensor's type and place, with their gradient going to the tensor.

        The tensor's own values stay where `where` is false. The shape may be another.
        """
        raise _cannot_replay(self, "substitute")

    def convert(self, tensor: Any, dtype: str) -> Any:
        raise _cannot_replay(self, "convert")

    def wider_type(self, argument: object) -> Any:
        """The framework's float32, if an operation's argument names a half type. Else None."""
        return None

    def with_bits(self, tensor: Any, change: Callable[[Any], Any]) -> Any:
        """A float32 tensor whose bits, as int32, went through `change`. So do its gradient's."""
        raise _cannot_replay(self, "with_bits")

    def memory_of(self, tensor: Any) -> object:
        """An object that lives as long as the tensor's values do, and that its views share."""
        return tensor

    def copy(self, tensor: Any) -> Any:
        """An equal tensor that may be changed in place."""
        return tensor

    def products(self, inputs: Sequence[Any], weights: Sequence[Any]) -> str:
        """What a product of these float32 tensors would now round them to, if anything.

        `measured_products` finds out. The weights are a layer's own, and one of the two has some.
        """
        return ""

    def use_true_float32(self) -> None:  # noqa: B027
        """Stop such rounding for the rest of the process, where the framework has a switch."""

    def can_sample(self, tensor: Any) -> bool:
        """Whether `part` takes it. A recorder that reports no operations needs neither."""
        return False

    def part(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        """`tensor[index]`, cheaply, and as something that `to_host` or NumPy can read."""
        raise NotImplementedError

    def is_trained_in_place(self, tensor: Any) -> bool:
        """Whether it is a weight that holds its own gradient, and stays the same object."""
        return False

    def input_gradient(self, tensor: Any) -> Any:
        """The gradient that a tensor holds, if it holds one and is no weight."""
        return None

    def is_traced(self, tensor: Any) -> bool:
        """Whether it is a tracing compiler's placeholder."""
        return False

    def is_stale(self, value: object) -> bool:
        """Whether it is a placeholder that the running code can no longer use."""
        return False

    def write_into(self, tensor: Any, values: Any) -> None:
        """Give a tensor, in place, the values of another."""
        tensor[...] = values

    def replace_in(self, tree: Any, replacements: Mapping[int, Any]) -> Any:
        """A container like `tree`, with each tensor whose id is a key replaced."""
        return replace_leaves(tree, replacements)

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
    is_eager = False
    """Whether no call that is recorded is also traced into code that a later step runs again."""
    are_kernels = False
    is_built_on_others = False
    """Whether its modules may be another library's too, whose recorder must then leave them."""
    peers: Sequence["Modules"] = ()
    """The libraries whose modules may be mixed with these. `Calls.register` sets it."""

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

    def kind_of(self, module: Any) -> "Modules":
        """The library that speaks for a module in this one's model."""
        if not (self.peers and self.peers[0].is_built_on_others):
            return self
        return next((kind for kind in self.peers if kind.is_module(module)), self)

    def assign(self, module: Any, replacements: Mapping[int, Any]) -> Callable[[], object]:
        """Replace weights, by id, throughout a module. Returns what to call once it has run."""
        raise _cannot_replay(self, "assign")

    def replica(self, module: Any) -> Callable[..., Any]:
        """The module with the same parameters, and with buffers and other state of its own."""
        replica: Callable[..., Any] = copy.deepcopy(module, self._shared_with_replica(module))
        return replica

    def full_precision(self) -> AbstractContextManager[object]:
        """Turns off whatever computes in less precision than the tensors have."""
        return nullcontext()

    def _shared_with_replica(self, module: Any) -> dict[int, Any]:
        shared = {id(w): w for _, w, role in self.weights(module) if role is Role.PARAMETER}
        for _, child in self.children(module):
            shared |= self._shared_with_replica(child)
        return shared

    def forward(self, module: Any) -> Callable[..., Any]:
        """The function whose signature names a call's arguments."""
        return type(module).__call__

    def arguments(
        self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        return named_arguments(self.forward(module), args, kwargs)

    def type_name(self, module: Any) -> str:
        return type(module).__name__

    def unwrapped(self, module: Any) -> Any:
        """The model inside any wrappers that only compile or distribute it."""
        return module

    def contents(self, value: object) -> Mapping[str, Any]:
        """What an argument or result holds that is no container, such as a cache."""
        return attributes_of(value)

    def is_loss(self, module: Any) -> bool:
        return type(module).__name__.endswith("Loss")

    def precision(self) -> str:
        """The type that the framework is now set to compute in, whatever the tensors' types."""
        return ""

    def precision_of(self, module: Any) -> str:
        """The same for one module's own code, such as `tfloat32` for a convolution in cuDNN."""
        return ""


def _cannot_replay(recorder: object, method: str) -> TracediffError:
    return TracediffError(
        f"this framework's recorder cannot replay: {type(recorder).__name__} has no `{method}`. "
        "Use `tracediff record`."
    )

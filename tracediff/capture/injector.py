"""What a recording asks of a replay, which puts other values into the running program."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracediff.capture.calls.place import Place
from tracediff.capture.recorder import Modules
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.trace.model import Entry

Replacements = Mapping[int, Any]
"""For the id of a tensor, the tensor that the program must go on with."""


@dataclass(frozen=True)
class Invocation:
    """A module call that is about to be made."""

    kind: Modules
    module: Any
    forward: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    place: Place

    @property
    def arguments(self) -> dict[str, Any]:
        return self.kind.arguments(self.module, self.args, self.kwargs)


class Injector(ABC):
    is_running_a_copy = False
    """Whether the calls now being made are the replay's own, and are not to be recorded."""

    @abstractmethod
    def run(self, call: Invocation) -> Any:
        """Make the call, and have it recorded."""

    @abstractmethod
    def given(self, weights: Sequence[Weight]) -> Replacements:
        """For weights that have not been recorded yet."""

    @abstractmethod
    def replacements(
        self, entries: Sequence[Entry], items: Sequence[Leaf | Weight]
    ) -> Replacements:
        """For the items that have just been recorded, as these entries."""

    @abstractmethod
    def finish(self) -> None: ...

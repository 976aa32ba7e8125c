"""The run of a function, kept until it is known whether that function is a model or part of one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from types import CodeType
from typing import Any

from tracediff.capture.calls.following import Calls
from tracediff.capture.calls.place import Origin, Place
from tracediff.capture.recorder import Modules
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.trace.model import Role


@dataclass(eq=False)
class Run:
    code: CodeType
    origin: Origin
    data: Mapping[str, Any]
    """Its arguments that are no weights."""
    weights: Sequence[Leaf]
    """All that it can reach."""
    used: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """By id, the shapes of the weights that it or its parts have used."""
    parts: list["Run"] = field(default_factory=list)
    result: Any = None
    uses_weights_itself: bool = False
    computes: bool = False
    """Whether it does more than pick or move weights."""
    multiplies: bool = False
    """Whether it has a product of matrices or a convolution, as every model does."""
    ran: list["Run"] = field(default_factory=list)
    """The first models that it has run, once they are recorded."""
    drew_before: bool = False
    drew_last: bool = False
    """Whether a random number was drawn since its last part returned."""

    def add(self, part: "Run") -> None:
        self.parts.append(part)
        self.used |= part.used
        self.computes |= part.computes
        self.multiplies |= part.multiplies

    def models(self) -> list["Run"]:
        """Itself, unless it only runs one model, as a loss function or a decoding loop does."""
        parts = [part for part in self.parts if part.used]
        inner = [model for part in parts for model in part.models()]
        only_drives = not self.uses_weights_itself and all(p.used == self.used for p in parts)
        is_fit = self.multiplies and self.used and self.data and self.result is not None
        return [self] if is_fit and not (inner and only_drives) else inner


class FunctionCalls(Modules):
    """Records a model's run. A part is a call if its weights have a path to themselves."""

    immutable = True

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._drew = False

    def record(self, model: Run) -> Sequence[Weight]:
        root = self.type_name(model)
        weights = [Weight(root, leaf.slot, leaf.value) for leaf in model.weights]
        paths = {id(weight.value): weight.name.split(".")[:-1] for weight in reversed(weights)}
        self._record(model, Place(root, "", weights, origin=model.origin), paths)
        return weights

    def _record(self, run: Run, place: Place, paths: Mapping[int, list[str]]) -> None:
        self._calls.enter(self, run, run.data, place, drew=self._take_draw())
        self._record_parts(run, place, paths)
        self._calls.exit(run.result, drew=self._take_draw())

    def _record_parts(self, run: Run, place: Place, paths: Mapping[int, list[str]]) -> None:
        for part in run.parts:
            self._drew |= part.drew_before
            path = _common_path(paths[key] for key in part.used if key in paths)
            if part.computes and part.result is not None and len(path) > len(place.path):
                self._record(part, Place(place.root, path, (), origin=part.origin), paths)
            else:
                self._record_parts(part, place, paths)
        self._drew |= run.drew_last

    def _take_draw(self) -> bool:
        drew, self._drew = self._drew, False
        return drew

    def is_module(self, value: object) -> bool:
        return isinstance(value, Run)

    def children(self, module: Run) -> Iterable[tuple[str, Any]]:
        return ()

    def weights(self, module: Run) -> Iterable[tuple[str, Any, Role]]:
        return ()

    def attributes(self, module: Run) -> Mapping[str, Any]:
        return {}

    def type_name(self, module: Run) -> str:
        return module.code.co_name.strip("<>")

    def contents(self, value: object) -> Mapping[str, Any]:
        return {}

    def is_loss(self, module: Run) -> bool:
        return False


def _common_path(paths: Iterable[list[str]]) -> str:
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return ".".join(names[0] for names in levels)

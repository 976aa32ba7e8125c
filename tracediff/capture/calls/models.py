"""Gives modules their names: a label for each model, and a dotted path for what is inside it."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from tracediff.capture.recorder import Modules
from tracediff.capture.tensors.leaves import Weight
from tracediff.text import dotted
from tracediff.trace.model import Role

_below = lru_cache(maxsize=1 << 14)(dotted)
"""A model's paths are joined again at each of its calls."""


def walk(kind: Modules, module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every module in a tree with its path. One that is shared appears under each of its paths."""
    stack: list[tuple[str, Any, tuple[int, ...]]] = [(path, module, ())]
    while stack:
        path, module, ancestors = stack.pop()
        if id(module) not in ancestors:
            yield path, module
            if children := list(kind.kind_of(module).children(module)):
                inside = (*ancestors, id(module))
                stack += [(_below(path, name), child, inside) for name, child in reversed(children)]


def weights_in(kind: Modules, module: Any, root: str, path: str = "") -> list[Weight]:
    return weights_of(kind, walk(kind, module, path), root)


def weights_of(kind: Modules, owners: Iterable[tuple[str, Any]], root: str) -> list[Weight]:
    """The own weights of each module, which comes after its path."""
    return [
        Weight(root, _below(owner_path, name), value, role)
        for owner_path, owner in owners
        for name, value, role in kind.kind_of(owner).weights(owner)
    ]


class ModuleTree:
    """The paths of one model's modules, at the time of a call."""

    def __init__(self, kind: Modules, model: Any) -> None:
        # Keyed by id because some frameworks' modules are unhashable, and equal when empty.
        self._paths: dict[int, list[str]] = {}
        self.modules: list[tuple[str, Any]] = []
        """Each after its path. Holding them also keeps their ids from being used again."""
        self._callers_of_helpers: dict[int, set[str]] = {}
        self.adopt(kind, model, "")

    def __contains__(self, module: object) -> bool:
        return id(module) in self._paths

    def is_helper(self, module: Any) -> bool:
        return id(module) in self._callers_of_helpers

    def is_helper_elsewhere(self, module: Any, caller: str) -> bool:
        """Whether a module is a helper that has no name under this caller yet."""
        return caller not in self._callers_of_helpers.get(id(module), {caller})

    def adopt(self, kind: Modules, module: Any, path: str, *, is_helper: bool = False) -> None:
        """A helper has no weights and no home in the model, so each caller names it anew."""
        if is_helper:
            self._callers_of_helpers.setdefault(id(module), set()).add(path.rpartition(".")[0])
        for inner_path, inner in walk(kind, module, path):
            self._paths.setdefault(id(inner), []).append(inner_path)
            self.modules.append((inner_path, inner))

    def path_of(self, module: Any, caller: str = "", turn: int = 0) -> str:
        """A shared module is named by where it is called. `turn` counts the calls from there."""
        paths = self._paths[id(module)]
        inside = [path for path in paths if not caller or path.startswith(f"{caller}.")]
        if not inside:
            return paths[0]
        depth = min(path.count(".") for path in inside)
        nearest = [path for path in inside if path.count(".") == depth]
        return nearest[turn % len(nearest)]


@dataclass(frozen=True)
class _Known:
    label: str
    kind: Modules
    model: Callable[[], Any]


class Models:
    """The models that have been called. They are held weakly, so the program can free them."""

    def __init__(self) -> None:
        self._known: list[_Known] = []
        self._labels: Counter[str] = Counter()
        self._shapes: dict[str, dict[str, Mapping[str, tuple[int, ...]]]] = defaultdict(dict)
        self._loose: dict[tuple[str, str], Weight] = {}

    def label(self, kind: Modules, model: Any) -> str:
        name = kind.type_name(model)
        for known in self._known:
            if known.model() is model:
                return known.label
        weights = weights_in(kind, model, name)
        if kind.immutable or not weights:
            return self.label_by_shapes(name, weights)
        label = self._new_label(name)
        self._known.append(_Known(label, kind, weakref.ref(model)))
        return label

    def label_by_shapes(self, name: str, weights: Sequence[Weight]) -> str:
        """For a model that is a new object at each call. Other shapes show that it is another."""
        shapes = {w.name: tuple(w.value.shape) for w in weights if w.role is Role.PARAMETER}
        if not shapes:
            return name
        for label, known in self._shapes[name].items():
            if all(known.get(key, shape) == shape for key, shape in shapes.items()):
                return label
        label = self._new_label(name)
        self._shapes[name][label] = shapes
        return label

    def _new_label(self, name: str) -> str:
        self._labels[name] += 1
        return name if self._labels[name] == 1 else f"{name}#{self._labels[name]}"

    def add_loose(self, weights: Sequence[Weight]) -> None:
        """The weights of a model that is no object."""
        self._loose |= {(w.root, w.name): replace(w, value=weakref.ref(w.value)) for w in weights}

    def owner_of(self, kind: Modules, module: Any) -> Any | None:
        """The known model that a module is part of."""
        for known, model in self._alive():
            if known.kind is kind and any(inner is module for _, inner in walk(kind, model)):
                return model
        return None

    def weights(self) -> list[Weight]:
        """Every known model's parameters and buffers, as they are now."""
        own = [w for known, m in self._alive() for w in weights_in(known.kind, m, known.label)]
        loose = (replace(weight, value=weight.value()) for weight in self._loose.values())
        return own + [weight for weight in loose if weight.value is not None]

    def modules(self) -> Iterator[tuple[str, str, Any]]:
        """Every module of every known model, after its model's label and its path."""
        for known, model in self._alive():
            yield from ((known.label, path, module) for path, module in walk(known.kind, model))

    def _alive(self) -> list[tuple[_Known, Any]]:
        # Each is held from here on: a collection may run at any moment.
        alive = [(known, model) for known in self._known if (model := known.model()) is not None]
        self._known = [known for known, _ in alive]
        return alive

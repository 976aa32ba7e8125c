"""Reads an optax optimizer's settings from the closures that are all it is made of."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import optax

from tracediff.recorder import Leaf
from tracediff_jax.trees import nodes_in

_OPTIMIZERS = {
    "scale_by_adam": "Adam",
    "scale_by_amsgrad": "Adam",
    "scale_by_factored_rms": "Adafactor",
    "scale_by_lion": "Lion",
    "scale_by_rms": "RMSprop",
    "scale_by_rss": "Adagrad",
    "scale_by_stddev": "RMSprop",
}
_FACTORIES = {name.lower(): name for name in (*_OPTIMIZERS.values(), "AdamW", "SGD")}
_SHARED_NAMES = {"b1": "beta1", "b2": "beta2", "learning_rate": "lr"}
_DECAY_NAMES = {"trace": "momentum", "scale_by_rms": "alpha", "scale_by_stddev": "alpha"}
_GATHERER = "MultiSteps"
_RATES = {"scale": "step_size", "scale_by_schedule": "step_size_fn"}


@dataclass(frozen=True)
class _Part:
    """One transformation: the function that made it, and the values that it closed over."""

    maker: str
    values: Mapping[str, Any]


def describe(update: Any, before: Any, after: Any) -> list[tuple[str, list[Leaf]]]:
    """The name and settings of the optimizer, or of each one that it partitions among.

    `before` and `after` are its states around this update.
    """
    groups = []
    for parts in _groups(update):
        if any("clip" not in part.maker for part in parts):
            name, settings = _name(parts), _settings(parts, before, after)
            if name in ("Adam", "AdamW"):
                settings |= {"bias_correction": True, "decoupled_weight_decay": name == "AdamW"}
            groups.append((name, [Leaf(key, value) for key, value in settings.items()]))
    return groups


def accumulator_in(update: Any) -> Any | None:
    """The MultiSteps that an optimizer is, or is made with."""
    parts = (part for group in _groups(update) for part in group)
    return next((part.values["steps"] for part in parts if part.maker == _GATHERER), None)


def _groups(value: Any, within: tuple[int, ...] = ()) -> list[list[_Part]]:
    """The parts of an optimizer in order. There are several lists if it partitions."""
    if id(value) in within:
        return [[]]
    within = (*within, id(value))
    value = inspect.unwrap(value, stop=inspect.ismethod) if inspect.isfunction(value) else value
    if isinstance(steps := getattr(value, "__self__", value), optax.MultiSteps):
        own = _Part(_GATHERER, {"steps": steps})
        return [[own, *group] for group in _groups(steps.inner_opt, within)]
    if isinstance(value, optax.GradientTransformation):
        return _groups(value[1], within)
    if isinstance(value, Mapping):
        branches = [v for v in value.values() if isinstance(v, optax.GradientTransformation)]
        return [group for branch in branches for group in _groups(branch, within)] or [[]]
    if isinstance(value, list | tuple):
        groups: list[list[_Part]] = [[]]
        for item in value:
            groups = [first + second for first in groups for second in _groups(item, within)]
        return groups
    if not (inspect.isfunction(value) and "update" in value.__name__):
        return [[]]
    closed = dict(_closure(value))
    inner = _groups(list(closed.values()), within)
    return inner if any(inner) else [[_Part(value.__qualname__.partition(".")[0], closed)]]


def _closure(function: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable was never assigned.
            yield name, cell.cell_contents


def _name(parts: Sequence[_Part]) -> str:
    makers = [part.maker for part in parts]
    for position, part in enumerate(parts):
        if factory := part.values.get("inner_factory"):
            name = getattr(factory, "__name__", part.maker)
            return _FACTORIES.get(name, name)
        if name := _OPTIMIZERS.get(part.maker, ""):
            decoupled = name == "Adam" and "add_decayed_weights" in makers[position:]
            return "AdamW" if decoupled else name
    plain = ("identity", "trace", "add_decayed_weights", _GATHERER, *_RATES)
    others = (maker for maker in makers if maker not in plain and "clip" not in maker)
    return next(others, "SGD").removeprefix("scale_by_")


def _settings(parts: Sequence[_Part], before: Any, after: Any) -> dict[str, Any]:
    counts = [state.count for state in _states(before, lambda s: "count" in s._fields)]
    settings: dict[str, Any] = {}
    rates = []
    for part in parts:
        if "inner_factory" in part.values:
            injected = _states(after, lambda state: "hyperparams" in state._fields)
            settings |= next((state.hyperparams for state in injected), {})
        elif part.maker in _RATES:
            rates.append(_scheduled(part.values[_RATES[part.maker]], counts))
        elif part.maker == "add_decayed_weights":
            settings["weight_decay"] = _scheduled(part.values["weight_decay"], counts)
        else:
            names = {"decay": _DECAY_NAMES.get(part.maker, "decay")}
            settings |= {names.get(key, key): value for key, value in part.values.items()}
    if rates:
        settings["lr"] = abs(math.prod(rates))
    return {_SHARED_NAMES.get(key, key): value for key, value in settings.items()}


def _scheduled(setting: Any, counts: Sequence[Any]) -> Any:
    return setting(counts[0]) if callable(setting) else setting


def _states(tree: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    def is_wanted(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields") and wanted(node)

    return [node.value for node in nodes_in(tree, is_wanted) if is_wanted(node.value)]

"""Pairs the settings of two optimizers, step by step. Only those that differ are worth a pair."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tracediff.align.model import Pair
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.in_memory import holding
from tracediff.trace.model import Entry, OptimizerRun, Role, Trace
from tracediff.trace.stages import Stage

_ADAM = ("lr", "beta1", "beta2", "eps", "weight_decay", "bias_correction", "amsgrad", "maximize")
_SHARED = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "sgd": ("lr", "momentum", "weight_decay", "maximize"),
    "lion": ("lr", "beta1", "beta2", "weight_decay"),
    "rmsprop": ("lr", "alpha", "maximize"),
    "adagrad": ("lr", "maximize"),
}
"""What every framework means the same by. Of any other optimizer, only the rate is compared."""
_ROUNDING = 1e-6
WARM_UP = 5e-3
"""Early in a long warm-up, a float32 schedule subtracts two numbers that are nearly equal."""
_LAST = 1 << 60
"""An id that puts a setting after the updates of its step, which show its effect."""


def differing_settings(reference: Trace, candidate: Trace) -> Iterator[Pair]:
    ours, theirs = (
        grouped(trace.optimizer_runs, lambda run: (run.step, run.type.lower()))
        for trace in (reference, candidate)
    )
    peak = max(_values(reference.optimizer_runs, "lr"), default=0.0)
    for (step, kind), runs in ours.items():
        for key in _SHARED.get(kind, ("lr",)):
            a, b = _values(runs, key), _values(theirs.get((step, kind), ()), key)
            if key == "weight_decay" and any(a) and any(b):  # A mask spares weights as a 0 does.
                a, b = a - {0}, b - {0}
            close = (WARM_UP, _ROUNDING * abs(peak)) if key == "lr" else (_ROUNDING, 0.0)
            lone_a, lone_b = _without(a, b, *close), _without(b, a, *close)
            if a and b and (lone_a or lone_b):
                views = [_view(key, step, min(x)) for x in (lone_a or a, lone_b or b)]
                yield Pair(views[0], views[1], "same name")


def _values(runs: Sequence[OptimizerRun], key: str) -> set[float]:
    """As a set, since frameworks group their parameters in different ways."""
    given = (run.settings.get(key) for run in runs)
    return {float(value) for value in given if isinstance(value, int | float)}


def _without(
    values: set[float], others: set[float], relative: float, absolute: float
) -> set[float]:
    return {
        value
        for value in values
        if not any(math.isclose(value, x, rel_tol=relative, abs_tol=absolute) for x in others)
    }


def _view(key: str, step: int, value: float) -> View:
    entry = Entry(
        id=_LAST, name=key, stage=Stage.UPDATES, step=step, dtype="", shape=(), role=Role.SETTING
    )
    return View(holding(entry, np.array(value)))

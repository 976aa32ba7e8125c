"""The parts of the judge that can be taken out, and how."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

from tracediff.judge import tuning
from tracediff.judge.noise import conditioning, forward, training
from tracediff.judge.noise.allowance import Noise
from tracediff.judge.rules import RULES

_ESTIMATES: dict[ModuleType, dict[str, object]] = {
    conditioning: {
        **dict.fromkeys(["_few_sums", "_products", "_scores", "_difference"], 1.0),
        **dict.fromkeys(["_rectification", "_centring"], 1.0),
        "gain_in_small_rows": Noise(),
        "summation_error": 0.0,
    },
    forward: {"_bias_error": 0.0, "_channel_error": 0.0, "_is_computed": False},
    training: {"_clipping_error": 0.0, "_common_factor": 0.0, "_eps_of_uncompared_logits": 0.0},
}
"""The functions that widen an allowance, each with the answer that widens nothing."""
_ENDLESS_COUNT = 10**9


@dataclass(frozen=True)
class Part:
    """A number, an estimate or an excuse."""

    name: str
    removed: Callable[[], AbstractContextManager[object]]


def all_parts() -> list[Part]:
    numbers = [
        Part(name, partial(patch.object, tuning, name, _off(name, value)))
        for name, value in vars(tuning).items()
        if name.isupper()
    ]
    estimates = [
        Part(name, partial(patch.object, module, name, lambda *_, x=answer: x))
        for module, answers in _ESTIMATES.items()
        for name, answer in answers.items()
    ]
    finders = dict.fromkeys(find for rule in RULES.values() for find in rule.excuses)
    excuses = [Part(find.__name__, partial(_without, find)) for find in finders]
    return [*numbers, *estimates, *excuses]


def _off(name: str, value: float | Noise) -> float | Noise:
    """The value with which a number has no effect, as the table's docstring gives it."""
    off = 1 if name.endswith("_GAIN") else math.inf if name.startswith("MOST_") else 0
    if isinstance(value, Noise):
        return Noise.even(off)
    return min(off, _ENDLESS_COUNT) if isinstance(value, int) else off


@contextmanager
def _without(excuse: object) -> Iterator[None]:
    rules = {
        kind: replace(rule, excuses=[find for find in rule.excuses if find is not excuse])
        for kind, rule in RULES.items()
    }
    with patch.dict(RULES, rules):
        yield


@contextmanager
def numbers_read() -> Iterator[set[str]]:
    """The names in the table that the judge reads meanwhile."""
    names: set[str] = set()

    class Watched(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            names.add(name)
            return super().__getattribute__(name)

    tuning.__class__ = Watched
    try:
        yield names
    finally:
        tuning.__class__ = ModuleType

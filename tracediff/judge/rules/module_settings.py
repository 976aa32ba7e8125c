"""Settings that two paired modules must share, even where this run hides their effect."""

import math
import re
from collections.abc import Iterator

from tracediff.align.model import Alignment
from tracediff.judge.model import Check
from tracediff.trace.model import Call, Trace

DROPOUT, EPS = "dropout", "eps"
_NAMES_EPS = re.compile(r"(^|_)eps(ilon)?$")
_IN_EFFECT = "dropout_in_effect"
_SWITCHES_OFF = ("argument.deterministic", "argument.inference", "deterministic", "inference")


class ModuleSettings:
    def __init__(self, alignment: Alignment) -> None:
        self._traces = alignment.reference, alignment.candidate
        self._parents = {call.parent for call in alignment.reference.calls.values()}
        self._compares_dropout = all(trace.environment.get("no_dropout") for trace in self._traces)
        self._both_drop_in_eval = all(map(_drops_in_eval, self._traces))

    def checks(self, ours: Call, theirs: Call) -> Iterator[Check]:
        """Only those that fail."""
        # A norm's eps matters only to small inputs. A block may only hand its own on.
        a, b = _eps(ours), _eps(theirs)
        if ours.id not in self._parents and _differ(a, b):
            yield Check.failed(EPS, f"eps is {b:g}, not {a:g}")
        if self._compares_dropout:
            yield from self._dropout_checks(ours, theirs)

    def _dropout_checks(self, *calls: Call) -> Iterator[Check]:
        """With dropout turned off, no value shows a wrong rate or mode."""
        a, b = map(_dropout, calls)
        in_eval = any(map(_is_dropping_in_eval, calls)) and not self._both_drop_in_eval
        if _differ(a, b) or (in_eval and all(trace.format > 1 for trace in self._traces)):
            yield Check.failed(DROPOUT, f"the dropout in effect is {b or 0:g}, not {a or 0:g}")


def _differ(a: float | None, b: float | None) -> bool:
    return a is not None and b is not None and not math.isclose(a, b, rel_tol=0.01)


def _eps(call: Call) -> float | None:
    found = {v for k, v in call.settings.items() if _NAMES_EPS.search(k) and isinstance(v, float)}
    return found.pop() if len(found) == 1 else None


def _dropout(call: Call) -> float | None:
    """The rate in effect. None if the call shows none."""
    settings = call.settings
    rate = settings.get(_IN_EFFECT)
    if rate is None and DROPOUT in call.type.lower():
        is_off = next((settings[key] for key in _SWITCHES_OFF if key in settings), False)
        rate = settings.get("p", settings.get("rate"))
        rate = 0 if is_off or settings.get("training") is False else rate
    return float(rate) if isinstance(rate, int | float) else None


def _is_dropping_in_eval(call: Call) -> bool:
    return bool(call.settings.get(_IN_EFFECT)) and call.settings.get("training") is False


def _drops_in_eval(trace: Trace) -> bool:
    """As Monte Carlo dropout does. A framework that has no mode cannot show that it does not."""
    roots = [call for call in trace.calls.values() if call.parent is None]
    has_mode = any("training" in call.settings for call in roots)
    return not has_mode or any(map(_is_dropping_in_eval, trace.calls.values()))

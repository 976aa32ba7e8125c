"""Compares the settings of modules and optimizers, which may differ where no value shows it."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from tracediff.align.model import Pair
from tracediff.grouping import grouped
from tracediff.judge import tuning
from tracediff.judge.context import PairContext
from tracediff.judge.history import History, remembered
from tracediff.judge.model import Check, Quantity
from tracediff.measure.view import View
from tracediff.trace.in_memory import holding
from tracediff.trace.model import ARGUMENT, Call, Entry, OptimizerRun, Role, Trace
from tracediff.trace.old_formats import records_dropout_mode
from tracediff.trace.stages import Stage

_NAMES_EPS = re.compile(r"(^|_)eps(ilon)?$")
_IN_EFFECT = "dropout_in_effect"
_SWITCHES_OFF = (f"{ARGUMENT}deterministic", f"{ARGUMENT}inference", "deterministic", "inference")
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


def module_checks(context: PairContext) -> Iterator[Check]:
    """For a call's output, the checks of its module's `eps` and dropout that fail."""
    history, (ref, cand) = context.history, context.pair.entries
    if ref.role is not Role.OUTPUT or ref.call is None or cand.call is None:
        return
    if history.is_brief(context.pair):
        return
    traces = history.alignment.traces
    calls = traces[0].calls[ref.call], traces[1].calls[cand.call]
    # A norm's eps matters only to small inputs. A block may only hand its own on.
    if ref.call not in history.reference.children and _differ(*(eps := [*map(_eps, calls)])):
        yield Check.failed(Quantity.EPS, reference=eps[0], candidate=eps[1])
    # With dropout turned off, no value shows a wrong rate or mode.
    if all(trace.environment.get("no_dropout") for trace in traces):
        a, b = map(_dropout, calls)
        in_eval = any(map(_is_dropping_in_eval, calls)) and not _both_drop_in_eval(history)
        if _differ(a, b) or (in_eval and all(map(records_dropout_mode, traces))):
            yield Check.failed(Quantity.DROPOUT, reference=a or 0, candidate=b or 0)


def _differ(a: float | None, b: float | None) -> bool:
    if a is None or b is None:
        return False
    return not math.isclose(a, b, rel_tol=tuning.MODULE_SETTING_ROUNDING)


def _eps(call: Call) -> float | None:
    found = {v for k, v in call.settings.items() if _NAMES_EPS.search(k) and isinstance(v, float)}
    return found.pop() if len(found) == 1 else None


def _dropout(call: Call) -> float | None:
    """The rate in effect. None if the call shows none."""
    settings = call.settings
    rate = settings.get(_IN_EFFECT)
    if rate is None and "dropout" in call.type.lower():
        is_off = next((settings[key] for key in _SWITCHES_OFF if key in settings), False)
        rate = settings.get("p", settings.get("rate"))
        rate = 0 if is_off or settings.get("training") is False else rate
    return float(rate) if isinstance(rate, int | float) else None


def _is_dropping_in_eval(call: Call) -> bool:
    return bool(call.settings.get(_IN_EFFECT)) and call.settings.get("training") is False


@remembered
def _both_drop_in_eval(history: History) -> bool:
    """Whether both sides may mean to, as Monte Carlo dropout does. One with no mode always may."""

    def may_drop(trace: Trace) -> bool:
        roots = [call for call in trace.calls.values() if call.parent is None]
        has_mode = any("training" in call.settings for call in roots)
        return not has_mode or any(map(_is_dropping_in_eval, trace.calls.values()))

    return all(map(may_drop, history.alignment.traces))


def differing_optimizer_settings(reference: Trace, candidate: Trace) -> Iterator[Pair]:
    """A pair of scalars for each setting that two optimizers of one type disagree on in a step."""
    ref, cand = (
        grouped(trace.optimizer_runs, lambda run: (run.step, run.type.lower()))
        for trace in (reference, candidate)
    )
    peak, rounding = (
        max(_values(reference.optimizer_runs, "lr"), default=0.0),
        tuning.SETTING_ROUNDING,
    )
    in_schedule = tuning.SCHEDULE_ROUNDING if _only_warms_up(reference) else rounding
    # An id beyond all others puts a setting after the updates of its step, which show its effect.
    id = max((entry.id for entry in reference), default=0) + 1 if ref else 0
    for (step, kind), runs in ref.items():
        for key in _SHARED.get(kind, ("lr",)):
            a, b = _values(runs, key), _values(cand.get((step, kind), ()), key)
            if key == "weight_decay" and any(a) and any(b):  # A mask spares weights as a 0 does.
                a, b = a - {0}, b - {0}
            is_rate = key == "lr"
            close = (in_schedule, rounding * abs(peak)) if is_rate else (rounding, 0.0)
            lone_a, lone_b = _without(a, b, *close), _without(b, a, *close)
            if a and b and (lone_a or lone_b):
                views = [_as_view(id, key, step, min(x)) for x in (lone_a or a, lone_b or b)]
                yield Pair(views[0], views[1], "same name")


def _only_warms_up(trace: Trace) -> bool:
    """Whether the rate still rises in the last step, so that its peak is not known."""
    steps = grouped(trace.optimizer_runs, lambda run: run.step).values()
    rates = [max(_values(runs, "lr"), default=0.0) for runs in steps]
    return len(rates) > 1 and rates[-1] > max(rates[:-1])


def optimizer_setting_check(pair: Pair) -> Check:
    """The check of such a pair, which always fails."""
    ref, cand = (float(view.read()) for view in pair.views)
    name = pair.reference.entry.name
    return Check.failed(Quantity.SETTING, name=name, reference=ref, candidate=cand)


def _values(runs: Sequence[OptimizerRun], key: str) -> set[float]:
    """A setting's values as a set, since frameworks group their parameters in different ways."""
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


def _as_view(id: int, key: str, step: int, value: float) -> View:
    entry = Entry(
        id=id, name=key, stage=Stage.UPDATES, step=step, dtype="", shape=(), role=Role.SETTING
    )
    return View(holding(entry, np.array(value)))

"""Causes that the modules' own recorded settings show."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from tracediff.align.names import without_numbers
from tracediff.explain.context import Cause, FaultContext
from tracediff.explain.wording import check_text
from tracediff.judge.model import Quantity
from tracediff.trace.model import ARGUMENT, LAUNCH, Call, Setting, Trace

_FEWEST_PEERS = 2


def wrong_setting(context: FaultContext) -> Cause | None:
    for check in context.ruling.checks:
        if check.quantity is Quantity.EPS:
            return Cause("eps", "a different eps in a normalisation", check_text(check))
        if check.quantity is Quantity.DROPOUT:
            return Cause("setting", "another dropout rate or mode", check_text(check))
        if check.quantity is Quantity.SETTING:
            name = context.entry.name.replace("_", " ")
            return Cause("optimizer", f"the optimizer's settings: {name}", check_text(check))
    return None


def differing_setting(context: FaultContext) -> Cause | None:
    if context.divergence.calls is None:
        return None
    ref, cand = context.divergence.calls
    # A difference that earlier, agreeing calls also had is only a matter of spelling.
    harmless = {
        difference
        for a, b, _ in context.judgement.alignment.calls
        if a.id < ref.id and (a.type, b.type) == (ref.type, cand.type)
        for difference in _differences(a.settings, b.settings)
    }
    found = [d for d in _differences(ref.settings, cand.settings) if d not in harmless]
    if any(call.parent == ref.id for call in context.judgement.alignment.reference.calls.values()):
        found = [text for text in found if not text.startswith("training ")]  # Only leaves use it.
    evidence = "; ".join(found) or odd_setting(context)
    return (
        Cause("setting", "a setting that differs between the two modules", evidence)
        if evidence
        else None
    )


def uneven_padding(context: FaultContext) -> Cause | None:
    """With a stride, "SAME" pads the far edge more than the near one."""
    if context.divergence.calls is None:
        return None
    paddings = [call.settings.get("padding") for call in context.divergence.calls]
    strides = [
        c.settings.get(key) or 1 for c in context.divergence.calls for key in ("stride", "strides")
    ]
    is_same = [str(padding).lower() == "same" for padding in paddings]
    if None in paddings or is_same[0] == is_same[1] or all(is_same_setting(s, 1) for s in strides):
        return None
    evidence = f"padding is {paddings[1]}, not {paddings[0]}"
    return Cause("padding", "SAME padding, which is uneven with a stride", evidence)


def odd_setting(context: FaultContext) -> str | None:
    """A setting in which the candidate's module, and only it, departs from the other layers."""
    if context.divergence.calls is None:
        return None
    alignment = context.judgement.alignment
    ref, cand = context.divergence.calls
    intended = {str(value) for _, value, _ in _oddities(alignment.reference, ref)}
    for name, value, usual in _oddities(alignment.candidate, cand):
        if str(value) not in intended:
            return f"the candidate's {name} is {value} here, and {usual} in the other layers"
    return None


def _oddities(trace: Trace, call: Call) -> Iterator[tuple[str, Setting, str]]:
    for inner in (call, *(c for c in trace.calls.values() if c.parent == call.id)):
        pattern = without_numbers(inner.path)
        peers = {
            other.path: other.settings
            for other in trace.calls.values()
            if other.path != inner.path and without_numbers(other.path) == pattern
        }
        for key, value in inner.settings.items():
            usual = Counter(str(settings.get(key)) for settings in peers.values())
            is_odd = len(usual) == 1 and len(peers) >= _FEWEST_PEERS and str(value) not in usual
            if is_odd and "None" not in usual and not key.startswith(ARGUMENT):
                yield (
                    f"{inner.path.removeprefix(call.path)}.{key}".lstrip("."),
                    value,
                    next(iter(usual)),
                )


def _differences(ref: Mapping[str, Setting], cand: Mapping[str, Setting]) -> Iterator[str]:
    for key in ref:
        if key in cand and not key.startswith(LAUNCH) and not is_same_setting(ref[key], cand[key]):
            yield f"{key} is {cand[key]}, not {ref[key]}"


def is_same_setting(a: Setting, b: Setting) -> bool:
    """Frameworks spell a stride as 2 or as [2, 2], and keep a rate in float32 or float64."""
    if isinstance(a, list) or isinstance(b, list):
        items = [side if isinstance(side, list) else [side] for side in (a, b)]
        length = max(map(len, items))
        return all(map(is_same_setting, *(side * (length // len(side)) for side in items)))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=1e-5)
    return type(a) is not type(b) or str(a).lower() == str(b).lower()

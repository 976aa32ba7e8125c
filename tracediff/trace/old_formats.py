"""Brings traces of older formats into today's terms, so that no comparison need know of them."""

import re
from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from typing import Any

from tracediff.trace.dtypes import TEXT
from tracediff.trace.model import PRODUCTS, Call, Entry, Role, Trace
from tracediff.trace.stages import Stage

_CUDNN = re.compile(r"Conv(Transpose)?[123]d|LSTM|GRU|RNN")
_TYPES = {
    **dict.fromkeys(["high", "tensorfloat32", "TF32_TF32_F32"], "tfloat32"),
    **dict.fromkeys(["medium", "bfloat16", "BF16_BF16_F32"], "bfloat16"),
}


def with_stated_precision(trace: Trace) -> Trace:
    """A trace of format 1 with what each call rounded to, worked out from its device's flags."""
    facts = trace.environment
    has_cuda, products = "cuda" in str(facts.get("devices")), ""
    if has_cuda:
        products = _TYPES.get(str(facts.get("float32_matmul_precision")), "")
    if (devices := str(facts.get("jax_devices", ["cpu"])).lower()) != "['cpu']":
        setting = facts.get("jax_default_matmul_precision")
        default = "bfloat16" if "tpu" in devices else "high"
        products = _TYPES.get(default if setting in (None, "default") else str(setting), products)
    has_cudnn = bool(has_cuda and facts.get("cudnn_allow_tf32"))
    if not (products or has_cudnn):
        return trace

    def stated(call: Call) -> Call:
        is_cudnn = has_cudnn and _CUDNN.fullmatch(call.type)
        return replace(call, products=products or ("tfloat32" if is_cudnn else ""))

    note = "its accelerator was set to round float32 products, which is allowed for"
    return replace(
        trace,
        calls={id: stated(call) for id, call in trace.calls.items()},
        environment={**facts, PRODUCTS: products},
        notes=[*trace.notes, *[note] * bool(products)],
    )


def records_dropout_mode(trace: Trace) -> bool:
    """Whether a trace's calls say if their dropout was in effect."""
    return trace.format > 1


def in_common_format(reference: Trace, candidate: Trace) -> tuple[Trace, Trace]:
    """Both traces in the same steps, and without what the older one's format could not hold."""
    reference, candidate = (
        _in_the_steps_of(reference, candidate),
        _in_the_steps_of(candidate, reference),
    )
    return _held_by_both(reference, candidate), _held_by_both(candidate, reference)


def _held_by_both(trace: Trace, other: Trace) -> Trace:
    """Without the optional entries and texts, which a dump or format 1 does not have."""
    if other.format >= min(trace.format, 2):
        return trace

    def is_new(entry: Entry) -> bool:
        is_text = entry.dtype == TEXT and other.format == 1
        return entry.role is not Role.RESULT and (entry.optional or is_text)

    return replace(trace, entries=[entry for entry in trace if not is_new(entry)])


def _in_the_steps_of(trace: Trace, other: Trace) -> Trace:
    """A training of format 1, cut where the other trace's steps end: after the same losses.

    That format saw no update that a program made by hand, and so kept such a training as one step.
    """
    if trace.format != 1 or other.format < 2 or any(entry.step for entry in trace):
        return trace
    losses, other_losses = ([e for e in side if e.role is Role.LOSS] for side in (trace, other))
    is_by_hand = not (trace.optimizer_runs or other.optimizer_runs) and trace.ranks == 1
    if not (is_by_hand and len(losses) == len(other_losses) and losses and other.entries[-1].step):
        return trace
    ends = [loss.id for loss in losses]
    steps = [*(loss.step for loss in other_losses), max(entry.step for entry in other)]
    first_entries = {
        trace.root_of(e.call): e.id for e in reversed(trace.entries) if e.call is not None
    }
    in_full = {call.step for call in other.calls.values() if not call.brief}
    counts: Counter[object] = Counter()

    def moment(item: Call | Entry, position: int) -> dict[str, Any]:
        step = steps[bisect_left(ends, position)]
        key = type(item), step, item.root, item.path, getattr(item, "stage", None)
        counts[key] += 1
        return {"step": step, "occurrence": counts[key] - 1}

    calls = {
        call.id: replace(call, **moment(call, first_entries.get(trace.root_of(call.id), 0)))
        for call in trace.calls.values()
    }
    entries = []
    for entry in trace:
        if entry.call is not None:
            call = calls[entry.call]
            entry = entry.replace(step=call.step, occurrence=call.occurrence)
            if call.step not in in_full and (call.parent is not None or entry.cached):
                continue
        else:  # A gradient comes after its loss.
            after = max((end for end in ends if end < entry.id), default=0)
            entry = entry.replace(
                **moment(entry, after if entry.stage is Stage.GRADIENTS else entry.id)
            )
            if entry.step not in in_full and entry.role not in (Role.LOSS, Role.NAMED):
                continue
        entries.append(entry)
    kept = {
        id: replace(call, brief=call.step not in in_full)
        for id, call in calls.items()
        if call.step in in_full or call.parent is None
    }
    return replace(trace, entries=entries, calls=kept, is_partial=True)

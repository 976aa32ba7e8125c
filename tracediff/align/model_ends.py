"""Moves the end of one side's model to where the other side has it.

One model may return probabilities, and the other leave the softmax to its script.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracediff.align.sampling import as_plain_floats, sample_distance
from tracediff.align.side import Side
from tracediff.measure.floats import LARGEST_READ
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.in_memory import holding
from tracediff.trace.model import Descends, Entry, Role, Trace
from tracediff.trace.operation_names import NUMPY
from tracediff.trace.stages import Stage

_SAME, _GROSS = 0.02, 0.1


def with_end_of(trace: Trace, other: Trace) -> Trace:
    """With a result in place of its model's outputs, if the other model returns just that.

    Not if the other script goes on to make something else of it, such as a second softmax.
    """
    results = [entry for entry in trace if _is_float_result(entry)]
    own, others = (_outputs(side) for side in (trace, other)) if results else ([], [])
    size = sum(entry.size for entry in own)
    if not 1 < size == sum(entry.size for entry in others) <= LARGEST_READ:
        return trace
    if any(entry.fed for entry in own):
        return trace  # Its script went on with the other side's output.
    wanted = _joined(others)
    if sample_distance(np.sort(_joined(own)), np.sort(wanted)) <= _GROSS:
        return trace
    alike = {entry: _joined([entry]) for entry in results if entry.size == size}
    end = next((e for e, values in alike.items() if sample_distance(values, wanted) <= _SAME), None)
    further = (_joined([e]) for e in other if _is_float_result(e) and e.size == size)
    if end is None or not all(_is_among(values, [*alike.values()]) for values in further):
        return trace
    parts = np.split(end.read().ravel(), np.cumsum([entry.size for entry in own[:-1]], dtype=int))
    maker = Side(trace).graph.maker(end)
    made_by = maker.id if maker and maker.name != NUMPY and len(own) == 1 else None
    moved = {
        entry: holding(entry, part.reshape(entry.shape).astype(entry.read().dtype)).replace(
            made_by=made_by or entry.made_by
        )
        for entry, part in zip(own, parts, strict=True)
    }
    note = f"its model's output is taken to be {end.name}, which the other side's model returns"
    return replace(trace, entries=[moved.get(e, e) for e in trace], notes=[*trace.notes, note])


def _is_float_result(entry: Entry) -> bool:
    is_whole_float = not (View(entry).is_sampled or View(entry).dtype.is_exact or entry.resolution)
    return entry.role is Role.RESULT and entry.descends is Descends.SURELY and is_whole_float


def _outputs(trace: Trace) -> list[Entry]:
    """The model's outputs, if all are in step 0, stored whole, and one to a run. Else empty."""
    outputs = [entry for entry in trace if entry.stage is Stage.LOGITS and entry.call is not None]
    is_plain = not any(View(e).is_sampled or View(e).is_condensed or e.step for e in outputs)
    return outputs if is_plain and len({entry.call for entry in outputs}) == len(outputs) else []


def _joined(entries: Sequence[Entry]) -> Array:
    return np.concatenate([as_plain_floats(entry.read()).ravel() for entry in entries])


def _is_among(values: Array, others: Sequence[Array]) -> bool:
    return any(sample_distance(values, other) <= _SAME for other in others)

"""How much of its result a quantised model has lost, and in which layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tracediff.align.model import weight_key
from tracediff.align.side import module_key, owner_key
from tracediff.grouping import grouped
from tracediff.judge.model import Judgement
from tracediff.judge.quantized.formats import is_quantized, quantizing_calls
from tracediff.report.figures.predictions import differs_in_quantization
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_COSTLIEST = 3


@dataclass(frozen=True)
class Loss:
    result: str
    error: float
    layers: Sequence[tuple[str, float]]
    """Those that add the most error to what they are given."""


def loss_to_quantization(judgement: Judgement) -> Loss | None:
    alignment = judgement.alignment
    if alignment.candidate.is_replay or not differs_in_quantization(judgement):
        return None
    floats = [r for r in judgement.rulings if not r.pair.reference.dtype.is_exact]
    lossy = {owner_key(weight_key(r.entry)) for r in floats if is_quantized(r.pair)}
    lossy |= set(map(module_key, quantizing_calls(alignment)))
    added: dict[str, float] = {}
    for id, own in grouped(
        (r for r in floats if not r.entry.cached), lambda r: r.entry.call
    ).items():
        if id is not None and module_key(call := alignment.reference.calls[id]) in lossy:
            given, made = (
                max((r.measurement.typical_row for r in own if r.entry.role is role), default=0.0)
                for role in (Role.INPUT, Role.OUTPUT)
            )
            name = call.path or call.root
            added[name] = max(math.sqrt(max(made**2 - given**2, 0)), added.get(name, 0.0))
    results = (r for r in floats if r.entry.stage in (Stage.LOGITS, Stage.RESULTS))
    if (worst := max(results, key=lambda r: r.measurement.typical_row, default=None)) is None:
        return None
    layers = sorted(added.items(), key=lambda item: -item[1])[:_COSTLIEST]
    return Loss(worst.entry.name, worst.measurement.typical_row, layers)

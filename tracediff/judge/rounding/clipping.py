"""Clipping divides every gradient by their overall norm, and so hands its error to them all."""

import math
from statistics import median

from tracediff.align.model import Pair
from tracediff.judge.model import Status
from tracediff.judge.rounding.conditioning import loss_in_sum
from tracediff.judge.rounding.noise import FEWEST_FOR_SCALE, scale_error
from tracediff.judge.rules.movement import measure_movement
from tracediff.judge.ruling_index import RulingIndex, weight_identity
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_MOST_LOST = 0.2
_NEGLIGIBLE = 2e-5
_WEIGHTS_READ = 5


def error_of_norm(index: RulingIndex, step: int) -> float:
    """That of the gradients themselves, or what summing their squares in float32 has added."""
    gradients = index.of_stage(step, Stage.GRADIENTS)
    measured = [ruling.measurement for ruling in gradients if ruling.status is Status.PASS]
    ours = sum(m.reference_size**2 * m.elements for m in measured) ** 0.5
    theirs = sum(m.candidate_size**2 * m.elements for m in measured) ** 0.5
    error = abs(ours - theirs) / max(ours, theirs) if ours != theirs else 0.0
    most = _most_lost(measured)
    # A CPU can lose percents in a large embedding. So only a factor that all show is allowed.
    shown = _common_factor(index, step) if most > _NEGLIGIBLE else 0.0
    return max(error, shown if shown <= most else 0.0)


def _most_lost(gradients: list[Measurement]) -> float:
    parts = [(m.size**2 * m.elements, min(loss_in_sum(m.elements), _MOST_LOST)) for m in gradients]
    total = sum(size for size, _ in parts)
    return total and sum(size * share for size, share in parts) / total


def _common_factor(index: RulingIndex, step: int) -> float:
    """How far apart the sizes of the optimizers' states are or, without any, of the updates."""
    large = [
        pair
        for pair, m in index.measured.items()
        if pair.reference.entry.step == step and m.elements >= FEWEST_FOR_SCALE and m.size
    ]
    states = [pair for pair in large if pair.reference.entry.role is Role.STATE]
    errors = [scale_error(index.measured[pair]) for pair in states] or _of_updates(large)
    return median(errors or [0.0])


def _of_updates(pairs: list[Pair]) -> list[float]:
    weights = [pair for pair in pairs if pair.reference.entry.role is Role.PARAMETER]
    before = {weight_identity(p): p for p in weights if p.reference.entry.stage is Stage.PARAMETERS}
    moves = [
        (old, new)
        for new in sorted(weights, key=lambda pair: pair.reference.size)
        if (old := before.get(weight_identity(new)))
        and old.reference.shape == new.reference.shape
        and old.reference.entry.checksum != new.reference.entry.checksum
    ]
    found = (measure_movement(*move, (), 0.0, 0.0) for move in moves[:_WEIGHTS_READ])
    sizes = ((moved.reference_size, moved.candidate_size) for moved in found)
    return [abs(math.log(ours / theirs)) for ours, theirs in sizes if ours and theirs]

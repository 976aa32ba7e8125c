"""Takes out a power of two that a program puts on its loss, and off its gradients, by hand.

float16 training does so against underflow. If it is never taken off, the updates still fail.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Alignment, Pair
from tracediff.measure.engine import measure
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.model import Entry, Role
from tracediff.trace.operations import Graph
from tracediff.trace.stages import Stage

_LEAST = 64
"""A smaller factor is more likely a sum in place of a mean."""
_SCALED = (Role.LOSS, Role.GRADIENT, Role.OUTPUT_GRADIENT)


def without_loss_scale(pairs: Sequence[Pair], alignment: Alignment) -> tuple[list[Pair], list[str]]:
    """With a note, if there was one."""
    losses = [pair for pair in pairs if _are_losses(pair)]
    for side in ("reference", "candidate") if losses else ():
        scale = _factor(losses[0], side)
        if scale >= _LEAST and _is_meant(losses[0], side, alignment) and _is_undone(pairs, scale):
            scales = {pair.reference.entry.step: _factor(pair, side) for pair in losses}
            note = f"the {side} scales its loss by {scale:g}; it is judged without that factor"
            return [_unscaled(pair, side, scales) for pair in pairs], [note]
    return list(pairs), []


def _are_losses(pair: Pair) -> bool:
    return all(entry.role is Role.LOSS and entry.size == 1 for entry in pair.entries)


def _factor(losses: Pair, side: str) -> float:
    """The nearest power of two, which may change from step to step."""
    ours, theirs = (abs(view.read().item()) for view in (losses.reference, losses.candidate))
    own, other = (ours, theirs) if side == "reference" else (theirs, ours)
    is_known = 0 < other < own < math.inf
    return 2.0 ** round(math.log2(own) - math.log2(other)) if is_known else 1.0


def _is_meant(losses: Pair, side: str, alignment: Alignment) -> bool:
    maker = Graph(getattr(alignment, side)).maker(getattr(losses, side).entry)
    return maker is not None and maker.name == "mul"


def _is_undone(pairs: Sequence[Pair], scale: float) -> bool:
    """Whether updates are judged, and no optimizer's state has the factor."""
    states = (p for p in pairs if p.reference.entry.role is Role.STATE and p.reference.size > 1)
    if state := next((p for p in states if p.is_measurable and not p.is_sketched), None):
        measured = measure(state.reference, state.candidate)
        small, large = sorted((measured.reference_size, measured.candidate_size))
        if large > math.sqrt(scale) * small:
            return False
    updates = (p.reference.entry for p in pairs if p.reference.entry.stage is Stage.UPDATES)
    return any(entry.role is Role.PARAMETER for entry in updates)


def _unscaled(pair: Pair, side: str, scales: Mapping[int, float]) -> Pair:
    entry, layout = (view := getattr(pair, side)).entry, view.layout
    if entry.role not in _SCALED or entry.absent or pair.is_sketched or entry.step not in scales:
        return pair
    data = _Divided(entry, scales[entry.step])
    unscaled = entry.replace(data=data, dtype=data.dtype, checksum=None)
    return pair.replace(**{side: View(unscaled, layout)})


@dataclass(frozen=True, eq=False)
class _Divided:
    source: Entry
    divisor: float

    @property
    def dtype(self) -> str:
        """In float16 it would underflow, which is what the scale was for."""
        return "float32" if self.source.dtype == "float16" else self.source.dtype

    def bits(self) -> Array:
        values = self.source.read().astype(self.dtype)
        return HostTensor.of(np.asarray(values / self.divisor).astype(self.dtype)).bits

    def verify(self) -> None:
        pass

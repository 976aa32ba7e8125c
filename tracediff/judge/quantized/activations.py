"""What it must cost that a call quantises the tensors that it works on, or keeps in its cache."""

import math
from collections.abc import Iterable

import numpy as np

from tracediff.align.model import Alignment
from tracediff.judge.model import Ruling
from tracediff.judge.rounding.noise import Noise
from tracediff.measure.floats import LARGEST_READ, finite_floats
from tracediff.measure.quantization_error import implied_by_range
from tracediff.measure.view import View
from tracediff.trace.model import QUANTIZES, Call, Settings
from tracediff.trace.sketch import sketch_of

_NEAREST = 6
_OF_A_STEP = 0.25


def quantizing_calls(alignment: Alignment) -> dict[Call, Settings]:
    """For each of the reference's calls in which either side quantises, the format."""
    found = {}
    for side, trace in enumerate((alignment.reference, alignment.candidate)):
        paired = {calls[side]: calls[0] for calls in (pair[:2] for pair in alignment.calls)}
        for call in (call for call in trace.calls.values() if QUANTIZES + "bits" in call.settings):
            if own := next((paired[c] for c in trace.lineage(call.id) if c in paired), None):
                found[own] = call.settings
    return found


def cost_of(settings: Settings, in_hand: Iterable[Ruling]) -> Noise:
    """The most for any of the last tensors that the code had in hand, from their values alone."""
    bits, block, eps = (settings.get(QUANTIZES + key) for key in ("bits", "block", "eps"))
    if isinstance(eps, float):
        return Noise.even(_OF_A_STEP * eps)
    cost = Noise()
    floats = [
        View(entry)
        for ruling in in_hand
        if ruling.status.agrees and not ruling.pair.reference.dtype.is_exact
        for entry in [entry for entry in ruling.pair.entries if not sketch_of(entry)][:1]
        if entry.shape and not entry.cached
    ]
    for view in floats[-_NEAREST:]:
        if view.size and isinstance(bits, int) and 1 < bits <= 16:
            rows = view.elements().reshape(-1, view.shape[-1])
            values = finite_floats(np.asarray(rows[:: math.ceil(view.size / 16 / LARGEST_READ)]))
            width = min(block, view.shape[-1]) if isinstance(block, int) and block > 0 else None
            shape = values.shape if block == 0 else (1, width or view.shape[-1])
            error = implied_by_range(values, shape, bits, holds_zero=True)
            cost |= Noise(error.typical, error.worst, error.typical)
    return cost

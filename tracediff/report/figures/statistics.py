"""Describes one tensor's values in a line, reading a block at a time."""

import numpy as np

from tracediff.measure.engine import BLOCK, measure
from tracediff.measure.gathering import in_blocks
from tracediff.measure.view import View
from tracediff.trace.sketch import sketch_of


def statistics(view: View) -> str:
    if not view.size:
        return "none"
    measured = measure(view, view)
    special = {"NaN": measured.reference_nans, "infinite": measured.reference_infinities}
    special["masked"] = measured.masked
    parts = [f"{count:,} {kind}" for kind, count in special.items() if count]
    if count := view.size - sum(special.values()):
        extremes, mean = _extremes_and_mean(view, count)
        low, high = (
            format(x, "" if view.dtype.is_exact else ".6g") for x in (min(extremes), max(extremes))
        )
        parts.insert(0, f"from {low} to {high}, mean {mean:.4g}, rms {measured.reference_size:.4g}")
    return ", ".join(parts)


def _extremes_and_mean(view: View, count: int) -> tuple[list[float], float]:
    """Of the `count` elements that are finite."""
    if sketch := sketch_of(view.entry):
        kept = sketch.summary.statistics
        return [
            int(x) if view.dtype.is_exact else x for x in (kept.lowest, kept.highest)
        ], kept.mean
    extremes, mean = [], 0.0
    for values in in_blocks(view.elements(), BLOCK):
        block = values if view.dtype.is_exact else values.real.astype(np.float64)
        if (finite := block[np.isfinite(block)]).size:
            extremes += [finite.min().item(), finite.max().item()]
            mean += float(np.sum(finite.astype(np.float64) / count))
    return extremes, mean

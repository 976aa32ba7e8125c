"""Measures many pairs on all cores, and those that repeat the same bits only once."""

import os
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor

from tracediff.align.model import Pair
from tracediff.align.side import grouped
from tracediff.config.tolerances import Tolerance
from tracediff.judge.fills import without_fills
from tracediff.judge.plain import closeness_for
from tracediff.measure.engine import measure
from tracediff.measure.measurement import Closeness, Measurement
from tracediff.measure.view import View
from tracediff.progress import progress

_MOST_THREADS = 8


def measure_in_order(pairs: Mapping[Pair, Tolerance]) -> dict[Pair, tuple[Measurement, Tolerance]]:
    """Where no tolerance is given, a pair with fills is replaced by one that masks them."""
    measured = _measure_all({pair: closeness_for(given, pair) for pair, given in pairs.items()})
    final = {
        pair if given.is_explicit else without_fills(pair, measured[pair]): given
        for pair, given in pairs.items()
    }
    measured |= _measure_all({pair: Closeness() for pair in final if pair not in measured})
    return {pair: (measured[pair], given) for pair, given in final.items()}


def _measure_all(pairs: Mapping[Pair, Closeness]) -> dict[Pair, Measurement]:
    repeats = list(grouped(pairs, lambda pair: (_content(pair), pairs[pair])).values())
    measured: dict[Pair, Measurement] = {}
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        results = pool.map(lambda same: _measure(same[0], pairs[same[0]]), repeats)
        with progress("Comparing", sum(same[0].reference.size for same in repeats)) as advance:
            for same, measurement in zip(repeats, results, strict=True):
                measured |= dict.fromkeys(same, measurement)
                advance(same[0].reference.size)
    finally:
        pool.shutdown(cancel_futures=True)
    return measured


def _measure(pair: Pair, closeness: Closeness) -> Measurement:
    if pair.is_measurable:
        return measure(pair.reference, pair.candidate, pair.keep, closeness)
    present = [view for view in (pair.reference, pair.candidate) if not view.entry.absent]
    return _against_zeros(present[0], pair) if len(present) == 1 else Measurement()


def _against_zeros(view: View, pair: Pair) -> Measurement:
    """A gradient that is absent on one side means the same as zeros."""
    alone = measure(view, view)
    size, is_reference = alone.reference_size, view is pair.reference
    return Measurement(
        elements=alone.elements,
        error_size=size,
        reference_size=size if is_reference else 0.0,
        candidate_size=0.0 if is_reference else size,
        unequal_non_finite=alone.reference_nans + alone.reference_infinities,
    )


def _content(pair: Pair) -> Hashable:
    views = pair.reference, pair.candidate
    mask = None if pair.keep is None else (pair.keep.shape, pair.keep.tobytes())
    bits = ((v.entry.checksum or v.entry, v.entry.dtype, v.entry.shape, v.layout) for v in views)
    return *bits, mask

"""Measures many pairs side by side, and those that repeat the same bits only once."""

from collections.abc import Hashable, Mapping

from tracediff.align.model import Pair
from tracediff.config.tolerances import Tolerance
from tracediff.grouping import grouped
from tracediff.judge.pairs.fills import without_fills
from tracediff.judge.rules.plain import closeness_for
from tracediff.measure.engine import Request, measure_all
from tracediff.measure.measurement import Closeness, Measurement


def measure_in_order(pairs: Mapping[Pair, Tolerance]) -> dict[Pair, tuple[Measurement, Tolerance]]:
    """Where no tolerance is given, a pair with fills is replaced by one that masks them."""
    measured = _measure_all({pair: closeness_for(given, pair) for pair, given in pairs.items()})
    masked = without_fills({pair: measured[pair] for pair in pairs if not pairs[pair].is_explicit})
    measured |= _measure_all(dict.fromkeys(masked.values(), Closeness()))
    final = {masked.get(pair, pair): given for pair, given in pairs.items()}
    return {pair: (measured[pair], given) for pair, given in final.items()}


def _measure_all(pairs: Mapping[Pair, Closeness]) -> dict[Pair, Measurement]:
    measured = dict.fromkeys(pairs, Measurement())
    readable = (pair for pair in pairs if pair.is_measurable or len(pair.present) == 1)
    repeats = list(grouped(readable, lambda pair: (_content(pair), pairs[pair])).values())
    requests = [_request(pair, pairs[pair]) for pair, *_ in repeats]
    for same, found in zip(repeats, measure_all(requests), strict=True):
        for pair in same:
            measured[pair] = found if pair.is_measurable else _against_zeros(found, pair)
    return measured


def _request(pair: Pair, closeness: Closeness) -> Request:
    if pair.is_measurable:
        return Request(pair.reference, pair.candidate, pair.keep, closeness)
    (alone,) = pair.present
    return Request(alone, alone, None, Closeness())


def _against_zeros(alone: Measurement, pair: Pair) -> Measurement:
    """A gradient that is absent on one side means the same as zeros."""
    size, is_reference = alone.reference_size, pair.candidate.entry.absent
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

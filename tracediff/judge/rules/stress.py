"""Judges a module's results on variants of its input."""

from functools import cache, cached_property

from tracediff.align.model import Pair, weight_key
from tracediff.align.side import module_key
from tracediff.judge.excuses.experts import expert_counts
from tracediff.judge.model import Assessment, Check
from tracediff.judge.quantized.pair import is_quantized
from tracediff.judge.rounding.noise import after_many_calls, checks_within, scale_error
from tracediff.judge.rounding.precision import is_low
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.measurement import Measurement

_GAINS = {"small": 4, "large": 16, "shifted": 16}
_SHARPER_SCORES = 16
_MOST_IN_SIZE = 0.5
"""Where rounding decides which token or expert is chosen, only the result's size is the same."""


class StressRule:
    def __init__(self, index: RulingIndex) -> None:
        self._index = index
        self._routes = cache(self._has_router)

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        entry, eps = pair.reference.entry, self._index.precisions.of(pair)
        assert entry.call is not None
        calls = range(entry.call, self._index.reference.last_within[entry.call] + 1)
        # Large inputs sharpen attention's scores, and small ones flatten a router's into ties.
        is_sharpened = len(calls) > 1 and entry.slot != "small"
        gain = _GAINS.get(entry.slot, 1)
        by_size = [Check("error in size", scale_error(measured), _MOST_IN_SIZE)]
        if not self._quantized.isdisjoint(calls):
            checks = by_size
        elif not is_low(eps):
            allowed = after_many_calls(eps) * gain * (_SHARPER_SCORES if is_sharpened else 1)
            checks = checks_within(allowed, pair, measured)
        elif is_sharpened or any(map(self._routes, calls)):
            checks = by_size
        else:
            checks = checks_within(after_many_calls(eps) * min(gain, 2), pair, measured)
        faults = (r for r in self._index.faulty if r.entry.call is not None)
        return Assessment(checks, next((r for r in faults if r.entry.call in calls), None))

    @cached_property
    def _quantized(self) -> set[int]:
        """The calls in which the sides quantise differently, at a cost that the input decides."""
        index, side = self._index, self._index.reference
        lossy = (
            p for p, measured in index.measured.items() if is_quantized(p) and measured.error_size
        )
        users = {side.user_of(weight_key(pair.reference.entry)) for pair in lossy}
        calls = side.trace.calls.values()
        return {call.id for call in calls if call in index.quantizing or module_key(call) in users}

    def _has_router(self, call: int) -> bool:
        side = self._index.reference
        children = side.children.get(call, ())
        return any(expert_counts(child, side.trace.calls[call], side) for child in children)

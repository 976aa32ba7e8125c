"""Judges a module's results on variants of its input."""

from tracediff.align.model import Pair
from tracediff.judge.history import History
from tracediff.judge.model import Assessment
from tracediff.judge.rounding.noise import Noise, after_many_calls, checks_within
from tracediff.judge.rounding.precision import is_low
from tracediff.measure.measurement import Measurement

_GAINS = {"small": 4, "large": 16, "shifted": 16}
_SHARPER_SCORES = 16
_ANYTHING = Noise.even(2.0)


class StressRule:
    def __init__(self, history: History) -> None:
        self._history = history

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        entry, side = pair.reference.entry, self._history.reference
        assert entry.call is not None
        eps, first, last = (
            self._history.precisions.of(pair),
            entry.call,
            side.last_within[entry.call],
        )
        gain = _GAINS.get(entry.slot, 1)
        allowed = after_many_calls(eps) * (min(gain, 2) if is_low(eps) else gain)
        if last > first and entry.slot != "small":
            # In half precision, such inputs turn attention and routing into a lottery.
            allowed = _ANYTHING if is_low(eps) else allowed * _SHARPER_SCORES
        calls = range(first, last + 1)
        inside = (
            r for r in self._history.faulty if r.entry.call is not None and r.entry.call in calls
        )
        return Assessment(checks_within(allowed, pair, measured), next(inside, None))

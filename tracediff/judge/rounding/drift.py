"""How far two correct trainings may move apart, in the steps that are not kept in full."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from statistics import pstdev

from tracediff.align.model import weight_key
from tracediff.align.side import owner_key
from tracediff.grouping import grouped
from tracediff.judge.ruling_index import RulingIndex, pooled_error
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_GROWTH = 30
_LAG = 3
"""Drift is measured this many steps back, so that a steady bend cannot raise its own allowance."""
_LEAST_IN_LOSS, _MOST_ADDED_TO_LOSS = 1e-3, 0.1
_LEAST_IN_RESULTS, _MOST_ADDED_TO_RESULTS = 1e-2, 0.3
"""One ReLU that goes the other way gives a row of weights a step of its own."""
_WINDOW = 16
"""Once two runs have parted, their losses agree only on average over about this many batches."""
_IN_EVALUATION = 10
"""Only training hides a weight that noise alone moves, such as a bias before a batch norm."""


class Drift:
    def __init__(self, index: RulingIndex) -> None:
        self._index = index
        self._losses: dict[int, float] = {}
        self._recent: deque[tuple[float, float]] = deque(maxlen=_WINDOW)
        self._in_loss = _Lagged(self._loss_errors)
        self._in_results = _Lagged(self._result_errors)
        self._in_weights = cache(self._weight_error)
        runs = index.alignment.reference.optimizer_runs
        losses = (e for e in index.alignment.reference if e.role is Role.LOSS)
        self._first_update = min(
            [*(r.step for r in runs), *(e.step for e in losses)], default=math.inf
        )

    def has_begun(self, step: int) -> bool:
        return step > self._first_update

    def add_loss(self, step: int, error: float, ours: float, theirs: float) -> None:
        self._losses[step] = max(error, self._losses.get(step, 0.0))
        self._recent.append((ours, theirs))

    def of_loss(self, step: int) -> float:
        """At most as much more as the reference's own loss differs from one batch to the next."""
        seen = self._in_loss.before(step)
        jumps = (_gap(a, b) for (a, _), (b, _) in pairwise(self._recent))
        most = seen + max([_MOST_ADDED_TO_LOSS, *jumps])
        return min(max(_GROWTH * seen, _LEAST_IN_LOSS), most) if step else 0.0

    def in_mean_loss(self) -> float:
        """Less twice its standard error, since parted runs win and lose batches by chance."""
        gaps = [math.copysign(_gap(a, b), a - b) for a, b in self._recent]
        by_chance = 2 * pstdev(gaps) / math.sqrt(_WINDOW) if len(gaps) == _WINDOW else 0.0
        return _gap(sum(a for a, _ in self._recent), sum(b for _, b in self._recent)) - by_chance

    def in_results(self, step: int) -> float:
        return self._in_results.before(step)

    def of_results(self, step: int, *, is_evaluation: bool) -> float:
        seen = self._in_results.before(step)
        least = max(_LEAST_IN_RESULTS, _IN_EVALUATION * self._in_weights() * is_evaluation)
        return min(max(_GROWTH * seen, least), seen + _MOST_ADDED_TO_RESULTS)

    def _loss_errors(self, step: int) -> Iterable[float]:
        yield self._losses.get(step, 0.0)
        for ruling in self._index.agreeing_floats(step, Stage.LOGITS):
            if not self._index.is_brief(ruling.pair):
                yield ruling.measurement.relative_error

    def _result_errors(self, step: int) -> Iterable[float]:
        return (r.measurement.typical_row for r in self._index.agreeing_floats(step, Stage.LOGITS))

    def _weight_error(self) -> float:
        """The largest in any module, after the updates that were kept in full."""
        updates = (
            ruling
            for ruling in self._index.rulings
            if ruling.entry.stage is Stage.UPDATES and ruling.entry.role is Role.PARAMETER
            if ruling.status.agrees
        )
        modules = grouped(updates, lambda r: (r.entry.step, owner_key(weight_key(r.entry))))
        return max(map(pooled_error, modules.values()), default=0.0)


def _gap(a: float, b: float) -> float:
    return abs(a - b) / (max(a, b) or 1.0)


class _Lagged:
    """The largest error of any step up to some steps ago."""

    def __init__(self, errors_in: Callable[[int], Iterable[float]]) -> None:
        self._errors_in = errors_in
        self._largest: list[float] = []

    def before(self, step: int) -> float:
        if not step:
            return 0.0
        last = max(step - _LAG, 0)
        for earlier in range(len(self._largest), last + 1):
            self._largest.append(max([*self._largest[-1:], *self._errors_in(earlier)], default=0.0))
        return self._largest[last]

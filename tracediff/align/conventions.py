"""Chooses among the layouts that fit a shape, by the conventions that the port has shown.

Values alone must not choose. After a bug none fits, and a tensor that the port transposed by
mistake fits all too well.
"""

from collections import Counter
from collections.abc import Sequence

from tracediff.align.sampling import UNRELATED, Fit

_DECISIVE = 0.5


def clear_winner(fits: Sequence[Fit]) -> Fit | None:
    """The layout that the values leave no doubt about."""
    best, *others = sorted(fits, key=lambda fit: fit.distance)
    beats_others = all(best.distance < _DECISIVE * other.distance for other in others)
    return best if best.distance < UNRELATED and beats_others else None


class Conventions:
    def __init__(self) -> None:
        self._votes: Counter[tuple[int, ...]] = Counter()

    def observe(self, fits: Sequence[Fit], *, trusted: bool = False) -> None:
        """Learn from a pair whose values are clear, if its shapes alone demand a transposition."""
        winner = clear_winner(fits) if fits else None
        if winner and (trusted or not winner.order or all(fit.order for fit in fits)):
            self._votes[winner.order] += 1

    def choose(self, fits: Sequence[Fit], *, trusted: bool = False) -> Fit:
        """`trusted` lets values justify a layout that nothing else in the port uses."""
        if not (trusted or all(fit.order for fit in fits)):
            fits = [fit for fit in fits if not fit.order or self._votes[fit.order]]
        if winner := clear_winner(fits):
            return winner
        nearest = min(fit.distance for fit in fits)
        plausible = [f for f in fits if f.distance * _DECISIVE <= nearest] or fits
        return max(plausible, key=lambda fit: self._votes[fit.order])

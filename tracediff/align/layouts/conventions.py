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
    """The transpositions that a port has been seen to use, with how often."""

    def __init__(self) -> None:
        self._votes: Counter[tuple[int, tuple[int, ...]]] = Counter()

    def observe(self, fits: Sequence[Fit], *, trusted: bool = False) -> None:
        """Learn from a pair whose values are clear. Pairs must come in the order of the data flow.

        A new transposition is learnt only where no known one fits the shapes.
        """
        winner = clear_winner(fits) if fits else None
        if winner and (trusted or winner in self._usual(fits)):
            self._votes[_convention(winner)] += 1

    def choose(self, fits: Sequence[Fit], *, trusted: bool = False) -> Fit:
        """The fit to use: the clear winner by values, or else the port's most usual close layout.

        Unless `trusted`, layouts that the port is already known to use are preferred to any other.
        """
        fits = fits if trusted else self._usual(fits)
        if winner := clear_winner(fits):
            return winner
        nearest = min(fit.distance for fit in fits)
        plausible = [f for f in fits if f.distance * _DECISIVE <= nearest] or fits
        return max(plausible, key=lambda fit: self._votes[_convention(fit)])

    def _usual(self, fits: Sequence[Fit]) -> Sequence[Fit]:
        usual = [fit for fit in fits if not fit.order or self._votes[_convention(fit)]]
        return fits if all(fit.is_loose for fit in usual) else usual


def _convention(fit: Fit) -> tuple[int, tuple[int, ...]]:
    """The key under which a layout is counted: its number of axes, and their order.

    Each number of axes is counted apart, since a port's layout of matrices says nothing about its
    images.
    """
    return len(fit.order) or sum(length > 1 for length in fit.candidate.shape), fit.order

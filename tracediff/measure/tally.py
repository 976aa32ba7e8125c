"""What a pass has found in a part of a pair, and how the parts add up to a measurement."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracediff.measure.measurement import Measurement
from tracediff.measure.rows import Pieces, Sums


@dataclass(eq=False, slots=True)
class Tally:
    """Findings are noted in the order of their places, so the first of equals wins."""

    pieces: Pieces
    run: range
    sums: Sums
    counts: Counter[str] = field(default_factory=Counter)
    """Those of `Measurement`, and `non_finite`: the places with a NaN or an infinity."""
    max_abs: float | int = 0.0
    worst: int | None = None
    first_unequal_non_finite: int | None = None

    @classmethod
    def empty(cls, pieces: Pieces, run: range, *, scaled: bool) -> "Tally":
        return cls(pieces, run, Sums.zeros(len(run), scaled=scaled))

    @classmethod
    def joined(cls, parts: Sequence["Tally"]) -> "Tally":
        """Of all the parts of a pair, in order."""
        if len(parts) == 1:
            return parts[0]
        pieces = parts[0].pieces
        whole = cls(pieces, pieces.all, Sums.joined([part.sums for part in parts]))
        for part in parts:
            whole.counts.update(part.counts)
            if part.worst is not None:
                whole.note_error(part.max_abs, part.worst)
            if part.first_unequal_non_finite is not None:
                whole.note_unequal_non_finite(part.first_unequal_non_finite)
        return whole

    def sums_of(self, run: range) -> Sums:
        return self.sums[run.start - self.run.start : run.stop - self.run.start]

    def note_error(self, error: float | int, place: int) -> None:
        if error > self.max_abs:
            self.max_abs, self.worst = error, place

    def note_unequal_non_finite(self, place: int) -> None:
        if self.first_unequal_non_finite is None:
            self.first_unequal_non_finite = place

    def measurement(self, shape: tuple[int, ...]) -> Measurement:
        counts = dict(self.counts)
        elements = self.pieces.size - self.counts["masked"]
        finite = elements - counts.pop("non_finite", 0)
        share = self.pieces.size / finite if finite else 0.0
        with np.errstate(all="ignore"):
            norms = self.sums.norms(self.pieces)
        sizes = [min(norm * math.sqrt(share), sys.float_info.max) for norm in norms.whole]
        first = self.first_unequal_non_finite
        worst = self.worst if first is None else first
        return Measurement(
            elements=elements,
            max_abs=self.max_abs,
            mean_abs=min(norms.mean_error * share, float(self.max_abs)),
            worst_index=None if worst is None else tuple(map(int, np.unravel_index(worst, shape))),
            error_size=sizes[0],
            reference_size=sizes[1],
            candidate_size=sizes[2],
            cosine=norms.cosine,
            row_errors=norms.rows[0].copy(),  # A view would keep all three rows alive.
            row_sizes=np.maximum(norms.rows[1], norms.rows[2]),
            **counts,
        )

"""Reads both sides of a pair, and its mask, as contiguous runs of pieces."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from threading import Lock

import numpy as np

from tracediff.measure.gathering import gathered
from tracediff.measure.rows import Pieces
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.mapped import release_pages

_BLOCKS_IN_BAND = 32
# Each gathering of a transposed side goes through its whole file, so it takes several bands.
_BLOCKS_GATHERED = 128


@dataclass(frozen=True, eq=False, slots=True)
class Band:
    pieces: Pieces
    run: range
    start: int
    a: Array
    b: Array
    keep: Array | None

    def part(self, run: range) -> "Band":
        if run == self.run:
            return self
        start, stop = self.pieces.span(run)
        place = slice(start - self.start, stop - self.start)
        keep = None if self.keep is None else self.keep[place]
        return Band(self.pieces, run, start, self.a[place], self.b[place], keep)

    def matrices(self) -> Iterator["Band"]:
        """Blocks with a row for each piece, and with a mask only if it hides anything."""
        for block in map(self.part, self.pieces.matrices(self.run)):
            shape, keep = (len(block.run), -1), block.keep
            keep = None if keep is None or keep.all() else keep.reshape(shape)
            a, b = block.a.reshape(shape), block.b.reshape(shape)
            yield Band(self.pieces, block.run, block.start, a, b, keep)


class SharedPair:
    """A pair that its parts share, so that a tensor which must be unpacked is unpacked once."""

    def __init__(self, reference: View, candidate: View, keep: Array | None) -> None:
        if reference.shape != candidate.shape:
            raise ValueError(f"cannot measure shape {reference.shape} against {candidate.shape}")
        self.reference, self.candidate, self._keep = reference, candidate, keep
        self._lock = Lock()
        self._sides: tuple[Array, Array] | None = None

    def __reduce__(self) -> tuple[type, tuple[View, View, Array | None]]:
        return SharedPair, (self.reference, self.candidate, self._keep)

    def bands(self, pieces: Pieces, within: range) -> Iterator[Band]:
        """Each is valid until the next is taken."""
        runs = list(pieces.runs(within, _BLOCKS_GATHERED * pieces.block))
        spans = [pieces.span(run) for run in runs]
        sides = self._opened()
        ref, cand = gathered(sides[0], spans), gathered(sides[1], spans)
        masks: Iterable[Array | None] = [None] * len(spans)
        if self._keep is not None:
            mask = np.broadcast_to(np.asarray(self._keep, bool), self.reference.shape)
            masks = gathered(mask, spans)
        band_size = _BLOCKS_IN_BAND * pieces.block
        for run, (start, _), a, b, keep in zip(runs, spans, ref, cand, masks, strict=True):
            whole = Band(pieces, run, start, a, b, keep)
            for shorter in pieces.runs(run, band_size):
                yield whole.part(shorter)
                if pieces.size > band_size:
                    release_pages(sides[0])
                    release_pages(sides[1])

    def _opened(self) -> tuple[Array, Array]:
        with self._lock:
            if self._sides is None:
                self._sides = self.reference.elements(), self.candidate.elements()
            return self._sides

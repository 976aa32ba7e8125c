"""One pass over a pair of tensors, in parts that any thread or machine can take."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tracediff.measure import c_pass, differences
from tracediff.measure.bands import Source
from tracediff.measure.executor import Task, run_all
from tracediff.measure.measurement import Closeness, Measurement
from tracediff.measure.numpy_pass import NumpyPass
from tracediff.measure.rows import Pieces, row_length
from tracediff.measure.sketches.estimates import estimate
from tracediff.measure.sketches.samples import is_sketched
from tracediff.measure.tally import Tally
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, DType

BLOCK = 1 << 15
_BLOCKS_IN_PART = 512
# Narrower types cannot overflow or vanish when squared in float64.
_SCALED = {"float64", "complex128"}


@dataclass(frozen=True, eq=False, slots=True)
class Request:
    """Two views of one shape. `keep` is false at masked positions, and broadcasts."""

    reference: View
    candidate: View
    keep: Array | None
    closeness: Closeness

    @property
    def is_sketched(self) -> bool:
        return is_sketched(self.reference, self.candidate)

    @property
    def pieces(self) -> Pieces:
        return Pieces(self.reference.size, row_length(self.reference.shape), BLOCK)


def measure(
    reference: View, candidate: View, keep: Array | None = None, closeness: Closeness | None = None
) -> Measurement:
    """Measure two views of one shape. `keep` is false at masked positions, and broadcasts."""
    request = Request(reference, candidate, keep, closeness or Closeness())
    if request.is_sketched:
        return _estimate(request)
    if len(tasks := _tasks(request)) == 1:
        return tasks[0].run().measurement(reference.shape)
    return Tally.joined(list(run_all("Measuring", tasks))).measurement(reference.shape)


def measure_all(requests: Sequence[Request]) -> list[Measurement]:
    """The same as `measure` for each, with small pairs and the parts of large ones side by side."""
    whole = [request for request in requests if not request.is_sketched]
    tallies = run_all("Comparing", (task for request in whole for task in _tasks(request)))
    found = {
        request: Tally.joined(parts).measurement(request.reference.shape)
        for request, parts in zip(whole, _of_each_pair(tallies), strict=True)
    }
    if sketched := [request for request in requests if request.is_sketched]:
        tasks = (Task(partial(_estimate, r), r.reference.size) for r in sketched)
        found |= zip(sketched, run_all("Estimating", tasks), strict=True)
    return [found[request] for request in requests]


def same_argmax(reference: View, candidate: View, keep: Array | None = None) -> tuple[int, int]:
    """How many rows have their largest value in the same place, and how many rows there are."""
    length = max(reference.shape[-1] if reference.shape else 1, 1)
    pieces = Pieces(reference.size, length, max(BLOCK, length))
    same = total = 0
    for band in Source(reference, candidate, keep).bands(pieces, pieces.all):
        for block in band.matrices():
            kept = block.keep
            ours = _argmax(block.a, reference.dtype, kept)
            agree = ours == _argmax(block.b, candidate.dtype, kept)
            real = agree if kept is None else agree[kept.any(axis=1)]
            same, total = same + int(np.count_nonzero(real)), total + real.size
    return same, total


def _argmax(block: Array, dtype: DType, keep: Array | None) -> Array:
    if keep is None:
        places: Array = block.argmax(axis=1)
        return places
    values = differences.plain(block, dtype)
    lowest = values.min() if dtype.is_exact else -np.inf
    places = np.where(keep, values, lowest).argmax(axis=1)
    # A masked place wins only by a tie, where every real value is the lowest.
    real: Array = np.where(keep[np.arange(len(keep)), places], places, keep.argmax(axis=1))
    return real


def _estimate(request: Request) -> Measurement:
    return estimate(request.reference, request.candidate, request.keep, request.closeness)


def _tasks(request: Request) -> list[Task[Tally]]:
    source, pieces = Source(request.reference, request.candidate, request.keep), request.pieces
    parts = list(pieces.runs(pieces.all, _BLOCKS_IN_PART * BLOCK)) or [pieces.all]
    work = partial(_tally, source, request.closeness, pieces)
    return [Task(partial(work, part), pieces.size // len(parts)) for part in parts]


def _tally(source: Source, closeness: Closeness, pieces: Pieces, part: range) -> Tally:
    dtypes = source.reference.dtype, source.candidate.dtype
    tally = Tally.empty(pieces, part, scaled=any(dtype.name in _SCALED for dtype in dtypes))
    in_numpy = None
    for band in source.bands(pieces, part):
        if not c_pass.add(tally, band, dtypes, closeness):
            in_numpy = in_numpy or NumpyPass(tally, dtypes, closeness)
            in_numpy.add(band)
    return tally


def _of_each_pair(tallies: Iterable[Tally]) -> Iterator[list[Tally]]:
    parts = []
    for tally in tallies:
        parts.append(tally)
        if tally.run.stop == tally.pieces.all.stop:
            yield parts
            parts = []

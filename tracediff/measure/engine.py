"""One pass over a pair of tensors, in parts that any thread or machine can take."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from tracediff.frozen import Frozen
from tracediff.grouping import grouped
from tracediff.measure import c_pass, differences
from tracediff.measure.bands import SharedPair
from tracediff.measure.executor import Task, run_all
from tracediff.measure.layouts import Shape
from tracediff.measure.measurement import Closeness, Measurement
from tracediff.measure.numpy_pass import NumpyPass
from tracediff.measure.rows import Pieces, row_length
from tracediff.measure.sketches.estimates import estimate
from tracediff.measure.tally import Tally, measurements
from tracediff.measure.values import is_sampled
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, DType

BLOCK = 1 << 15
_BLOCKS_IN_PART = 512
_BATCH = 256
# Narrower types cannot overflow or vanish when squared in float64.
_SCALED = {"float64", "complex128"}


class Request(Frozen, frozen=True, eq=False):
    """Two views of one shape. `keep` is false at masked positions, and broadcasts."""

    reference: View
    candidate: View
    keep: Array | None
    closeness: Closeness

    @property
    def is_sketched(self) -> bool:
        return is_sampled(self.reference, self.candidate)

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
        return _joined([tasks[0].run()], request)
    return _joined(list(run_all("Measuring", tasks)), request)


def measure_all(requests: Sequence[Request]) -> list[Measurement]:
    """The same as `measure` for each. Small pairs go in batches, and large ones in parts."""
    sketched = [request for request in requests if request.is_sketched]
    tasks = (Task(partial(_estimate, request), request.reference.size) for request in sketched)
    found: dict[Request, Measurement] = {}
    if sketched:
        found |= zip(sketched, run_all("Estimating", tasks), strict=True)
    small = [r for r in requests if r.reference.size <= BLOCK and r not in found]
    batches = [small[first : first + _BATCH] for first in range(0, len(small), _BATCH)]
    # They are mostly Python, so they are given no size that would call for threads.
    results = run_all("Comparing", (Task(partial(_measure_batch, batch), 0) for batch in batches))
    for batch, measured in zip(batches, results, strict=True):
        found |= zip(batch, measured, strict=True)
    large = [request for request in requests if request not in found]
    tallies = run_all("Comparing", (task for request in large for task in _tasks(request)))
    for request, parts in zip(large, _of_each_pair(tallies), strict=True):
        found[request] = _joined(parts, request)
    return [found[request] for request in requests]


def same_argmax(reference: View, candidate: View, keep: Array | None = None) -> tuple[int, int]:
    """How many rows have their largest value in the same place, and how many rows there are."""
    length = max(reference.shape[-1] if reference.shape else 1, 1)
    pieces = Pieces(reference.size, length, max(BLOCK, length))
    same = total = 0
    for band in SharedPair(reference, candidate, keep).bands(pieces, pieces.all):
        for block in band.matrices():
            kept = block.keep
            ref = _argmax(block.a, reference.dtype, kept)
            agree = ref == _argmax(block.b, candidate.dtype, kept)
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


def _measure_batch(requests: Sequence[Request]) -> list[Measurement]:
    """NumPy's cost for each call is spread over the pairs of one shape."""
    found: dict[Request, Measurement] = {}
    for (shape, *_), alike in grouped(requests, _kind).items():
        first = alike[0]
        pieces, dtypes = first.pieces, (first.reference.dtype, first.candidate.dtype)
        add, scaled = c_pass.whole_pass(pieces, dtypes, first.closeness), _is_scaled(dtypes)
        tallies = []
        for request in alike:
            tally = Tally.empty(pieces, pieces.all, scaled=scaled)
            ref, cand, keep = request.reference, request.candidate, request.keep
            if not (add and keep is None and add(tally, ref.elements(), cand.elements())):
                tally = _tally(SharedPair(ref, cand, keep), request.closeness, pieces, pieces.all)
            tallies.append(tally)
        found |= zip(alike, measurements(tallies, shape), strict=True)
    return [found[request] for request in requests]


def _kind(request: Request) -> tuple[Shape, str, str, Closeness]:
    ref, cand = request.reference, request.candidate
    return ref.shape, ref.entry.dtype, cand.entry.dtype, request.closeness


def _is_scaled(dtypes: Iterable[DType]) -> bool:
    return any(dtype.name in _SCALED for dtype in dtypes)


def _joined(parts: Sequence[Tally], request: Request) -> Measurement:
    return measurements([Tally.joined(parts)], request.reference.shape)[0]


def _tasks(request: Request) -> list[Task[Tally]]:
    source, pieces = SharedPair(request.reference, request.candidate, request.keep), request.pieces
    parts = list(pieces.runs(pieces.all, _BLOCKS_IN_PART * BLOCK)) or [pieces.all]
    work = partial(_tally, source, request.closeness, pieces)
    return [Task(partial(work, part), pieces.size // len(parts)) for part in parts]


def _tally(source: SharedPair, closeness: Closeness, pieces: Pieces, part: range) -> Tally:
    dtypes = source.reference.dtype, source.candidate.dtype
    tally = Tally.empty(pieces, part, scaled=_is_scaled(dtypes))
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

"""Pairs two results as the outputs behind them pair, where those lie in other rows or places."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from tracediff.align.model import Pair
from tracediff.align.tensors.masks import real_in, spread_mask
from tracediff.measure.layouts import Slice
from tracediff.measure.view import View
from tracediff.trace.model import Entry

OTHER_ORDER = "the same variable, with its rows in another order"


def like_their_sources(
    results: tuple[Entry, Entry], outputs: Sequence[Pair], evidence: str
) -> Iterator[Pair]:
    """Nothing, unless each result has a row for each row of its side's outputs."""
    offsets = []
    for side, result in enumerate(results):
        sources = sorted({pair.entries[side] for pair in outputs}, key=lambda entry: entry.id)
        ends = list(
            accumulate((entry.shape[0] if entry.shape else 0 for entry in sources), initial=0)
        )
        if not result.shape or result.shape[0] != ends[-1] or not all(e.shape for e in sources):
            return
        offsets.append(dict(zip(sources, ends, strict=False)))
    has_places = all(
        len(result.shape) > 1 and {entry.shape[1:2] for entry in own} == {result.shape[1:2]}
        for result, own in zip(results, offsets, strict=True)
    )
    is_one_variable = results[0].slot and results[0].slot == results[1].slot
    for pair in outputs:
        ours, theirs = (
            _part(result, source, own[source.entry], has_places=has_places)
            for result, source, own in zip(
                results, (pair.reference, pair.candidate), offsets, strict=True
            )
        )
        real = real_in(pair.keep) if has_places else None
        is_moved = is_one_variable and ours.layout[:1] != theirs.layout[:1]
        why = OTHER_ORDER if is_moved else evidence
        yield Pair(ours, theirs, why, spread_mask(real, ours.shape))


def _part(result: Entry, source: View, offset: int, *, has_places: bool) -> View:
    slices = {step.axis: step for step in reversed(source.layout) if isinstance(step, Slice)}
    rows = slices.get(0, Slice(0, 0, source.entry.shape[0]))
    part = View(result).then(Slice(0, offset + rows.start, offset + rows.stop))
    return part.then(slices[1]) if has_places and 1 in slices else part

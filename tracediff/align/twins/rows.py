"""Finds the twin of each row, or of each document in a row, among runs that have no history."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tracediff.align.sampling import Sampler, as_plain_floats
from tracediff.align.twins.runs import Row, RowLink, Run
from tracediff.grouping import grouped
from tracediff.measure.floats import LARGEST_READ
from tracediff.trace.dtypes import Array

_EXTREMES, _QUANTILES = 8, 16
_MOST_RIVALS = 8
_MOST_ROWS = 1 << 14


@dataclass(frozen=True)
class RowTwins:
    links: list[RowLink]
    lone: list[Row]
    """The reference's rows that have no twin, and need one."""
    spare: list[Row]
    """The same of the candidate."""

    @classmethod
    def of(
        cls, links: list[RowLink], wanting: Mapping[Row, bool], spare: Mapping[Row, bool]
    ) -> "RowTwins":
        """Each row comes with whether it is mere filler: a copy, or a constant at a batch's end.

        Filler needs no twin, unless the other side has data in its place.
        """
        data = [row for row, is_filler in spare.items() if not (is_filler and links)]
        linked = {link.theirs.run for link in links}
        is_let_off = links and not any(row.run in linked for row in data)
        copies = {link.ours for link in links}

        def fills(row: Row) -> bool:
            return row in copies or all(wanting.get(last) for last in row.run.rows[row.index :])

        lone = [
            row
            for row, is_filler in wanting.items()
            if not (is_filler and is_let_off and fills(row))
        ]
        return cls(links, lone, data)


@dataclass(frozen=True, eq=False)
class _Document:
    row: Row
    places: range
    text: bytes
    enough: Sequence[int]
    """The shorter lengths that hold all its tokens of any consequence."""

    def beginning(self, length: int) -> bytes:
        return self.text[: length * len(self.text) // len(self.places)]

    @property
    def is_filler(self) -> bool:
        return len(self.places) > 1 and self.text == self.beginning(1) * len(self.places)


def document_twins(
    ours: Sequence[Run], theirs: Sequence[Run], contexts: Mapping[Row, int], *, has_loss: bool
) -> RowTwins:
    a, b = ([d for run in runs for d in _documents(run, has_loss)] for runs in (ours, theirs))
    by_text, by_beginning = defaultdict(list), defaultdict(list)
    for document in b:
        by_text[document.text].append(document)
        for length in document.enough:
            by_beginning[document.beginning(length)].append(document)
    links, taken = [], set()
    wanting: dict[Row, bool] = {}
    for own in a:
        shorter = map(own.beginning, reversed(own.enough))
        rivals = [*by_text[own.text], *by_beginning[own.text]]
        rivals += (other for text in shorter for other in by_text.get(text, ()))
        if not rivals:
            wanting[own.row] = own.is_filler and wanting.get(own.row, True)
            continue
        twin = min(rivals, key=lambda d: (_unlikeness(own.row, d.row, contexts), d in taken))
        if twin in taken:
            wanting.setdefault(own.row, True)
        taken.add(twin)
        shift = twin.places.start - own.places.start
        links.append(RowLink(own.row, twin.row, own.places[: len(twin.places)], shift))
    return RowTwins.of(links, wanting, {d.row: d.is_filler for d in b if d not in taken})


def _unlikeness(ours: Row, theirs: Row, contexts: Mapping[Row, int]) -> tuple[bool, bool]:
    """Of two rows with one main input. A side may evaluate on what it then trains on."""
    is_other_context = contexts.get(ours) != contexts.get(theirs)
    return is_other_context, ours.run.is_evaluation != theirs.run.is_evaluation


def _documents(run: Run, has_loss: bool) -> Iterator[_Document]:
    assert run.tokens is not None
    # A causal model needs no mask for padding on the right.
    ends = run.tokens[:, -2:]
    pads = set(ends[ends[:, 0] == ends[:, -1], 0].tolist()) if run.mask is None else set()
    for row in run.rows:
        for places in row.documents():
            tokens = run.tokens[row.index, places.start : places.stop]
            is_padded = places.stop == run.shape[1] > 1 and tokens[-1] in pads
            others = np.flatnonzero(tokens != tokens[-1])
            needed = int(others[-1]) + 1 if is_padded and others.size else len(tokens)
            # One token more in every row is no padding, but a second end-of-text.
            most = len(tokens) - 1 - (set(run.tokens[:, -1].tolist()) <= pads)
            # A loss on the next token uses no prediction from the last, so a port need not feed it.
            enough = [*range(needed, most + 1), *[len(tokens) - 1] * has_loss]
            yield _Document(row, places, tokens.tobytes(), [length for length in enough if length])


def value_twins(
    ours: Sequence[Run],
    theirs: Sequence[Run],
    contexts: Mapping[Row, int],
    sampler: Sampler,
    tolerance: float,
) -> RowTwins:
    a, b = ([row for run in runs for row in run.rows] for runs in (ours, theirs))
    is_large = any(run.given and run.given.size > 16 * LARGEST_READ for run in (*ours, *theirs))
    if is_large or max(len(a), len(b)) > _MOST_ROWS:
        return RowTwins([], a, b)
    summary = cache(_order_statistics)
    same_bits = grouped(range(len(b)), lambda n: _bits(b[n]))
    statistics = np.array([summary(row) for row in b])
    links, taken = [], set()
    wanting: dict[Row, bool] = {}

    def is_constant(row: Row) -> bool:
        return math.prod(row.run.shape[1:]) > 1 and not np.ptp(summary(row))

    for own in a:
        gaps = np.abs(statistics - summary(own)).sum(1)
        near = np.flatnonzero(gaps <= tolerance * np.abs(summary(own)).sum()).tolist()
        near = same_bits.get(_bits(own), near)
        near.sort(key=lambda n: (_unlikeness(own, b[n], contexts), b[n] in taken, gaps[n]))
        rivals = (b[n] for n in near[:_MOST_RIVALS])
        if twin := next((row for row in rivals if _gap(own, row, sampler) <= tolerance), None):
            wanting |= {own: True} if twin in taken else {}
            taken.add(twin)
            links.append(RowLink(own, twin))
        else:
            wanting[own] = is_constant(own)
    return RowTwins.of(links, wanting, {row: is_constant(row) for row in b if row not in taken})


def _real_values(row: Row) -> Array:
    run = row.run
    assert run.given is not None
    values = as_plain_floats(row.of(run.given).read()[0])
    return values if run.mask is None or not values.ndim else values[run.real[row.index]]


def _bits(row: Row) -> int:
    return hash(_real_values(row).tobytes())


def _order_statistics(row: Row) -> Array:
    """They are the same in every layout. Noise differs in its extremes, and a photo in the rest."""
    values = np.sort(_real_values(row), None)
    last = values.size - 1
    ends = np.minimum(np.arange(_EXTREMES), last)
    places = np.r_[ends, np.linspace(0, last, _QUANTILES).astype(int), last - ends]
    return values[places] if values.size else np.zeros(len(places))


def _gap(ours: Row, theirs: Row, sampler: Sampler) -> float:
    assert ours.run.given and theirs.run.given
    if ours.run.mask is None and theirs.run.mask is None:
        return sampler.nearest(ours.of(ours.run.given), theirs.of(theirs.run.given))
    a, b = _real_values(ours), _real_values(theirs)
    return float(np.abs(a - b).sum() / (np.abs(a).sum() or 1)) if a.shape == b.shape else 2.0

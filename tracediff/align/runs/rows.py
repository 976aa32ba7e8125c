"""Matches each row, or each document in a row, among runs that have no history."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tracediff.align.padding import pad_tokens, unpadded_lengths
from tracediff.align.runs.model import ModelRun, Row, RowLink
from tracediff.align.sampling import Sampler, as_plain_floats
from tracediff.grouping import grouped
from tracediff.measure.floats import LARGEST_READ
from tracediff.trace.dtypes import Array

_EXTREMES, _QUANTILES = 8, 16
_MOST_RIVALS = 8
_MOST_ROWS = 1 << 14


@dataclass(frozen=True)
class RowMatches:
    """The rows that were matched, and those of each side that were not."""

    links: list[RowLink]
    lone: list[Row]
    """The reference's rows that have no partner, and need one."""
    spare: list[Row]
    """The same of the candidate."""

    @classmethod
    def of(
        cls, links: list[RowLink], wanting: Mapping[Row, bool], spare: Mapping[Row, bool]
    ) -> "RowMatches":
        """Each row comes with whether it is mere filler: a copy, or a constant at a batch's end.

        Filler needs no partner, unless the other side has data in its place.
        """
        data = [row for row, is_filler in spare.items() if not (is_filler and links)]
        linked = {link.cand.run for link in links}
        is_let_off = links and not any(row.run in linked for row in data)
        copies = {link.ref for link in links}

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
    """One text in a row, which may hold several if it is packed."""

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


def match_documents(
    ref: Sequence[ModelRun],
    cand: Sequence[ModelRun],
    contexts: Mapping[Row, int],
    *,
    has_loss: bool,
) -> RowMatches:
    a, b = ([d for run in runs for d in _documents(run, has_loss)] for runs in (ref, cand))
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
        partner = min(rivals, key=lambda d: (_unlikeness(own.row, d.row, contexts), d in taken))
        if partner in taken:
            wanting.setdefault(own.row, True)
        taken.add(partner)
        shift = partner.places.start - own.places.start
        links.append(RowLink(own.row, partner.row, own.places[: len(partner.places)], shift))
    return RowMatches.of(links, wanting, {d.row: d.is_filler for d in b if d not in taken})


def _unlikeness(ref: Row, cand: Row, contexts: Mapping[Row, int]) -> tuple[bool, bool]:
    """A sort key for rows with equal inputs: whether their contexts differ, then their modes.

    The mode is training or evaluation, since a side may evaluate on data that it then trains on.
    """
    is_other_context = contexts.get(ref) != contexts.get(cand)
    return is_other_context, ref.run.is_evaluation != cand.run.is_evaluation


def _documents(run: ModelRun, has_loss: bool) -> Iterator[_Document]:
    assert run.tokens is not None
    pads = pad_tokens(run.tokens) if run.mask is None else set()
    for row in run.rows:
        for places in row.documents():
            tokens = run.tokens[row.index, places.start : places.stop]
            lengths = unpadded_lengths(tokens, places, run.tokens, pads)
            # A loss on the next token uses no prediction from the last, so a port need not feed it.
            enough = [*lengths, len(tokens) - 1] if has_loss else lengths
            yield _Document(row, places, tokens.tobytes(), [length for length in enough if length])


def match_by_value(
    ref: Sequence[ModelRun],
    cand: Sequence[ModelRun],
    contexts: Mapping[Row, int],
    sampler: Sampler,
    tolerance: float,
) -> RowMatches:
    a, b = ([row for run in runs for row in run.rows] for runs in (ref, cand))
    is_large = any(run.given and run.given.size > 16 * LARGEST_READ for run in (*ref, *cand))
    if is_large or max(len(a), len(b)) > _MOST_ROWS:
        return RowMatches([], a, b)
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
        if partner := next((row for row in rivals if _gap(own, row, sampler) <= tolerance), None):
            wanting |= {own: True} if partner in taken else {}
            taken.add(partner)
            links.append(RowLink(own, partner))
        else:
            wanting[own] = is_constant(own)
    return RowMatches.of(links, wanting, {row: is_constant(row) for row in b if row not in taken})


def _real_values(row: Row) -> Array:
    run = row.run
    assert run.given is not None
    values = as_plain_floats(row.of(run.given).read()[0])
    return values if run.mask is None or not values.ndim else values[run.real[row.index]]


def _bits(row: Row) -> int:
    return hash(_real_values(row).tobytes())


def _order_statistics(row: Row) -> Array:
    """A row's smallest values, quantiles and largest values: a signature that no layout changes.

    Rows of noise differ in their extremes, and photos in their quantiles.
    """
    values = np.sort(_real_values(row), None)
    last = values.size - 1
    ends = np.minimum(np.arange(_EXTREMES), last)
    places = np.r_[ends, np.linspace(0, last, _QUANTILES).astype(int), last - ends]
    return values[places] if values.size else np.zeros(len(places))


def _gap(ref: Row, cand: Row, sampler: Sampler) -> float:
    assert ref.run.given and cand.run.given
    if ref.run.mask is None and cand.run.mask is None:
        return sampler.nearest(ref.of(ref.run.given), cand.of(cand.run.given))
    a, b = _real_values(ref), _real_values(cand)
    return float(np.abs(a - b).sum() / (np.abs(a).sum() or 1)) if a.shape == b.shape else 2.0

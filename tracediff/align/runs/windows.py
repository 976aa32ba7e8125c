"""Gathers matched rows into as few windows as it can: neighbouring rows, over the same places."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from tracediff.align.calls.windows import WHOLE, Crop, Window
from tracediff.align.padding import is_padded_tail
from tracediff.align.runs.model import ModelRun, RowLink, RunMatches
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Entry


def windows_of(matches: RunMatches, *, has_loss: bool) -> list[tuple[ModelRun, ModelRun, Window]]:
    found = [
        (a, b, _whole(a, b, (WHOLE, WHOLE), matches, has_loss=has_loss))
        for a, b in matches.whole_runs
    ]
    by_rows = grouped(matches.links, lambda link: (link.ref, link.cand, link.shift))
    links = (link for alike in by_rows.values() for link in _joined(alike))
    for alike in grouped(links, _but_for_its_row).values():
        alike.sort(key=lambda link: link.ref.index)
        for _, block in groupby(enumerate(alike), lambda item: item[1].ref.index - item[0]):
            first, *rest = (link for _, link in block)
            a, b = (
                Crop(row.run.shape[0], row.index, row.index + 1 + len(rest))
                for row in (first.ref, first.cand)
            )
            ref, cand = first.ref.run, first.cand.run
            if first.places is None:
                found.append((ref, cand, _whole(ref, cand, (a, b), matches, has_loss=has_loss)))
            else:
                found.append((ref, cand, _part(first, first.places, (a, b), matches)))
    return sorted(found, key=lambda item: (item[0].call.id, item[1].call.id))


def _but_for_its_row(link: RowLink) -> object:
    offset = link.cand.index - link.ref.index
    return link.ref.run, link.cand.run, offset, link.places, link.shift


def _joined(links: Sequence[RowLink]) -> Iterator[RowLink]:
    """The links between two rows, with the padding that both have beside them."""
    first, shift = links[0], links[0].shift
    if first.places is None:
        yield first
        return
    ref, cand = (row.run.real[row.index] for row in (first.ref, first.cand))
    start, stop = max(0, -shift), min(len(ref), len(cand) - shift)
    is_matched = np.zeros(len(ref), bool)
    for link in links:
        is_matched[list(link.places or ())] = True
    own, other = slice(start, stop), slice(start + shift, stop + shift)
    is_same = first.ref.tokens[own] == first.cand.tokens[other]  # One side may have no mask.
    is_padding = np.where(is_same, ~(ref[own] & cand[other]), ~(ref[own] | cand[other]))
    is_shared = is_matched[own] | is_padding
    for is_inside, run in groupby(range(start, stop), lambda place: is_shared[place - start]):
        if is_inside and is_matched[places := list(run)].any():
            yield RowLink(first.ref, first.cand, range(places[0], places[-1] + 1), shift)


def _whole(
    ref: ModelRun, cand: ModelRun, rows: tuple[Crop, Crop], matches: RunMatches, *, has_loss: bool
) -> Window:
    if matches.is_generation:
        return _part(RowLink(ref.rows[0], cand.rows[0]), range(ref.shape[1]), rows, matches)
    a, b = (
        InputRows(run.given, run.mask, crop) for run, crop in zip((ref, cand), rows, strict=True)
    )
    window = common_window(a, b, has_loss=has_loss)
    if _scores_few(ref, cand) and ref.shape == cand.shape:
        every = Crop(ref.shape[1], 0, ref.shape[1])
        return replace(window, reference=every, candidate=every, follows_tokens=True)
    return window


def _scores_few(*runs: ModelRun) -> bool:
    return any(run.first_position is not None and run.tokens is not None for run in runs)


def _part(link: RowLink, places: range, rows: tuple[Crop, Crop], matches: RunMatches) -> Window:
    crops, real = [], np.ones(len(places), bool)
    for row, shift, own in zip((link.ref, link.cand), (0, link.shift), rows, strict=True):
        (batch, length), start, stop = row.run.shape, places.start + shift, places.stop + shift
        crops.append(Crop(length, start, stop, batch if own.is_whole else 1))
        real = (
            real
            & row.run.real[slice(None) if own.is_whole else slice(own.start, own.stop), start:stop]
        )
    is_packed = any(len(list(row.documents())) > 1 for row in (link.ref, link.cand))
    follows_tokens = matches.is_generation or _scores_few(link.ref.run, link.cand.run)
    return Window(
        crops[0],
        crops[1],
        None if real.all() else real,
        drops_padding_only=not (follows_tokens or is_packed),
        follows_tokens=follows_tokens,
        is_packed=is_packed,
        rows=rows,
    )


@dataclass(frozen=True, eq=False)
class InputRows:
    """Some rows of a model's main input."""

    entry: Entry | None
    mask: Array | None
    """True at the real tokens of all the rows, if there is padding."""
    rows: Crop

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.entry.shape if self.entry else ()
        return shape if self.rows.is_whole else (self.rows.stop - self.rows.start, *shape[1:])

    @property
    def real(self) -> Array | None:
        return None if self.mask is None else self._rows_of(self.mask)

    @property
    def has_tokens(self) -> bool:
        return self.entry is not None and dtype_named(self.entry.dtype).is_exact

    def is_padding(self, positions: Array) -> bool:
        if (real := self.real) is not None:
            return real.shape == self.shape[:2] and not real[:, positions].any()
        if self.entry is None or View(self.entry).is_sampled or not self.has_tokens:
            return False
        return is_padded_tail(self._rows_of(self.entry.read()), positions)

    def _rows_of(self, values: Array) -> Array:
        return values if self.rows.is_whole else values[self.rows.start : self.rows.stop]


def common_window(ref: InputRows, cand: InputRows, *, has_loss: bool) -> Window:
    rows = ref.rows, cand.rows
    if _differ_in_length(ref.shape, cand.shape):
        short, long = sorted((ref, cand), key=lambda batch: batch.shape[1])
        if crop := _place_within(long, short.shape[1], has_loss=has_loss):
            whole = Crop(short.shape[1], 0, short.shape[1])
            real = short.real if long.real is None else long.real[:, crop.start : crop.stop]
            crops = (crop, whole) if long is ref else (whole, crop)
            return Window(*crops, real, drops_padding_only=True, rows=rows)
    return Window(real=cand.real if ref.real is None else ref.real, rows=rows)


def _differ_in_length(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return len(a) == len(b) > 1 and a[:1] + a[2:] == b[:1] + b[2:] and a != b


def _place_within(long: InputRows, wanted: int, *, has_loss: bool) -> Crop | None:
    """Where the shorter input lies in the longer one, if the rest of that is of no consequence."""
    batch, length = long.shape[:2]
    for start in (0, length - wanted):
        if long.is_padding(np.r_[:start, start + wanted : length]):
            return Crop(length, start, start + wanted, batch)
    # A loss on the next token uses no prediction from the last, so a port need not feed it.
    is_last_target = has_loss and long.has_tokens and length == wanted + 1
    return Crop(length, 0, wanted, batch) if is_last_target else None

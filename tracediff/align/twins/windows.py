"""Gathers twins into as few windows as it can: neighbouring rows, over the same places."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from tracediff.align.calls.windows import WHOLE, Crop, Window
from tracediff.align.twins.padding import Batch, common_window
from tracediff.align.twins.runs import RowLink, Run, Twins
from tracediff.grouping import grouped


def windows_of(twins: Twins, *, has_loss: bool) -> list[tuple[Run, Run, Window]]:
    found = [
        (a, b, _whole(a, b, (WHOLE, WHOLE), twins, has_loss=has_loss)) for a, b in twins.whole_runs
    ]
    by_rows = grouped(twins.links, lambda link: (link.ours, link.theirs, link.shift))
    links = (link for alike in by_rows.values() for link in _joined(alike))
    for alike in grouped(links, _but_for_its_row).values():
        alike.sort(key=lambda link: link.ours.index)
        for _, block in groupby(enumerate(alike), lambda item: item[1].ours.index - item[0]):
            first, *rest = (link for _, link in block)
            a, b = (
                Crop(row.run.shape[0], row.index, row.index + 1 + len(rest))
                for row in (first.ours, first.theirs)
            )
            ours, theirs = first.ours.run, first.theirs.run
            if first.places is None:
                found.append((ours, theirs, _whole(ours, theirs, (a, b), twins, has_loss=has_loss)))
            else:
                found.append((ours, theirs, _part(first, first.places, (a, b), twins)))
    return sorted(found, key=lambda item: (item[0].call.id, item[1].call.id))


def _but_for_its_row(link: RowLink) -> object:
    offset = link.theirs.index - link.ours.index
    return link.ours.run, link.theirs.run, offset, link.places, link.shift


def _joined(links: Sequence[RowLink]) -> Iterator[RowLink]:
    """The links between two rows, with the padding that both have beside them."""
    first, shift = links[0], links[0].shift
    if first.places is None:
        yield first
        return
    ours, theirs = (row.run.real[row.index] for row in (first.ours, first.theirs))
    start, stop = max(0, -shift), min(len(ours), len(theirs) - shift)
    is_twin = np.zeros(len(ours), bool)
    for link in links:
        is_twin[list(link.places or ())] = True
    own, other = slice(start, stop), slice(start + shift, stop + shift)
    is_same = first.ours.tokens[own] == first.theirs.tokens[other]  # One side may have no mask.
    is_padding = np.where(is_same, ~(ours[own] & theirs[other]), ~(ours[own] | theirs[other]))
    is_shared = is_twin[own] | is_padding
    for is_inside, run in groupby(range(start, stop), lambda place: is_shared[place - start]):
        if is_inside and is_twin[places := list(run)].any():
            yield RowLink(first.ours, first.theirs, range(places[0], places[-1] + 1), shift)


def _whole(
    ours: Run, theirs: Run, rows: tuple[Crop, Crop], twins: Twins, *, has_loss: bool
) -> Window:
    if twins.is_generation:
        return _part(RowLink(ours.rows[0], theirs.rows[0]), range(ours.shape[1]), rows, twins)
    a, b = (
        Batch(run.given, run.mask, crop) for run, crop in zip((ours, theirs), rows, strict=True)
    )
    window = common_window(a, b, has_loss=has_loss)
    if _scores_few(ours, theirs) and ours.shape == theirs.shape:
        every = Crop(ours.shape[1], 0, ours.shape[1])
        return replace(window, reference=every, candidate=every, follows_tokens=True)
    return window


def _scores_few(*runs: Run) -> bool:
    return any(run.first_position is not None and run.tokens is not None for run in runs)


def _part(link: RowLink, places: range, rows: tuple[Crop, Crop], twins: Twins) -> Window:
    crops, real = [], np.ones(len(places), bool)
    for row, shift, own in zip((link.ours, link.theirs), (0, link.shift), rows, strict=True):
        (batch, length), start, stop = row.run.shape, places.start + shift, places.stop + shift
        crops.append(Crop(length, start, stop, batch if own.is_whole else 1))
        real = (
            real
            & row.run.real[slice(None) if own.is_whole else slice(own.start, own.stop), start:stop]
        )
    is_packed = any(len(list(row.documents())) > 1 for row in (link.ours, link.theirs))
    follows_tokens = twins.is_generation or _scores_few(link.ours.run, link.theirs.run)
    return Window(
        crops[0],
        crops[1],
        None if real.all() else real,
        drops_padding_only=not (follows_tokens or is_packed),
        follows_tokens=follows_tokens,
        is_packed=is_packed,
        rows=rows,
    )

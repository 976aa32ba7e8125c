"""Excuses a discrete choice that rounding tipped the other way: an expert, or a quantised step."""

from collections.abc import Sequence

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge.model import Check, Ruling
from tracediff.text import counted
from tracediff.trace.dtypes import Array

_LARGEST = 1 << 24
_MOST_CHOICES = 8
_MOST_EXPERTS = 512
_MOST_LEVELS = 256
_MOST_TIPPED = 0.34
_NEAREST_SOURCES = 12


def excuse(pair: Pair, checks: Sequence[Check], sources: Sequence[Ruling]) -> str:
    """`sources` all agree, so any choice that differs between their two sides was a near tie."""
    if not pair.is_measurable or not 0 < pair.reference.size <= _LARGEST:
        return ""
    if any(check.wording for check in checks):
        return ""
    noisy = [s for s in sources if s.measurement.error_size and s.entry.size <= _LARGEST]
    ours, theirs = _values(pair)
    for source in reversed(noisy[-_NEAREST_SOURCES:]):
        for explain in (_tipped_choice, _tipped_step):
            if source.pair.is_measurable and (
                reason := explain(ours, theirs, pair, checks, source)
            ):
                return reason
    return ""


def _tipped_choice(
    ours: Array, theirs: Array, pair: Pair, checks: Sequence[Check], source: Ruling
) -> str:
    shape = source.pair.reference.shape
    is_index = pair.reference.dtype.is_exact
    if not shape or shape[-1] < 2 or (shape[-1] > _MOST_EXPERTS and not is_index):
        return ""
    rows = source.pair.reference.size // shape[-1]
    if not _has_rows(ours.shape, rows) or (shape[-1] >= ours.size // rows > _MOST_CHOICES):
        return ""
    a, b = ours.reshape(rows, -1), theirs.reshape(rows, -1)
    if is_index:
        differing = (a != b).any(axis=1)
    else:
        sizes = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
        differing = np.linalg.norm(a - b, axis=1) > checks[0].allowed * sizes
    scores = (side.reshape(rows, -1) for side in _values(source.pair))
    # Frameworks break an exact tie either way, so one counts as tipped too.
    ranked = [(np.argsort(-s, axis=1, kind="stable"), -np.sort(-s, axis=1)) for s in scores]
    top = min(_MOST_CHOICES, shape[-1] - 1)
    tipped = (ranked[0][0] != ranked[1][0])[:, :top].any(axis=1)
    for _, values in ranked:
        tipped |= (np.diff(values[:, : top + 1], axis=1) == 0).any(axis=1)
    count = int(differing.sum())
    if not count or (differing & ~tipped).any() or count > max(1, _MOST_TIPPED * rows):
        return ""
    return f"a near tie in {source.entry.name} went the other way in {counted(count, 'row')}"


def _tipped_step(
    ours: Array, theirs: Array, pair: Pair, checks: Sequence[Check], source: Ruling
) -> str:
    if source.pair.reference.shape != ours.shape or not ours.ndim:
        return ""
    levels = np.unique(ours)
    if not 1 < levels.size <= min(_MOST_LEVELS, ours.size // 4):
        return ""
    gaps = np.diff(levels)
    differing = np.abs(ours - theirs) > gaps.min() / 2
    before_ours, before_theirs = (side[differing] for side in _values(source.pair))
    low, high = np.sort([ours[differing], theirs[differing]], axis=0)
    skipped = np.searchsorted(levels, high - gaps.min() / 2) - np.searchsorted(
        levels, low + gaps.min() / 2
    )
    # Each output moved one level, and the way that its input moved.
    follows = np.sign(theirs - ours)[differing] == np.sign(before_theirs - before_ours)
    count = int(differing.sum())
    if not count or skipped.any() or not follows.all() or count > _MOST_TIPPED * ours.size:
        return ""
    return f"{counted(count, 'value')} of {source.entry.name} lay at the edge of a quantised step"


def _has_rows(shape: tuple[int, ...], rows: int) -> bool:
    return rows in np.cumprod([1, *shape])


def _values(pair: Pair) -> tuple[Array, Array]:
    keep = True if pair.keep is None else pair.keep
    ours, theirs = (
        np.nan_to_num(np.where(keep, view.read().real.astype(np.float64), 0.0), posinf=0, neginf=0)
        for view in (pair.reference, pair.candidate)
    )
    return ours, theirs

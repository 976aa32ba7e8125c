"""Finds padded positions, which hold junk that no measure should see."""

import math
import re
from collections.abc import Iterable

import numpy as np

from tracediff.config.settings import MaskRule
from tracediff.config.tolerances import name_matches
from tracediff.measure.floats import LARGEST_READ
from tracediff.measure.layouts import Shape
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry
from tracediff.trace.sketch import sketch_of

_MASK = re.compile(r"mask", re.IGNORECASE)
_OTHER_MASK = re.compile(r"loss|label|head|masked|decoder|causal|special", re.IGNORECASE)
_CONVENTION = re.compile(r"(attention|attn)_mask", re.IGNORECASE)
"""By convention it is true at real tokens."""
_LIKE_PADDING = re.compile(
    r"pad|(^|[./])((src|input|seq|token|key|encoder)_)?masks?$", re.IGNORECASE
)


def is_mask(entry: Entry) -> bool:
    return bool(_MASK.search(entry.slot or entry.name))


def real_positions(
    entries: Iterable[Entry], shape: Shape | None, rule: MaskRule, tokens: Entry | None = None
) -> Array | None:
    """True at the real tokens of a [batch, time] input. None if it has no padding.

    `entries` are searched for a mask; `shape` is the input's, if that is known. `tokens` is the
    input itself, whose constant positions confirm a mask.
    """
    if not rule.enabled:
        return None
    if rule.lengths:
        if shape and shape[:1] != (len(rule.lengths),):
            return None
        length = shape[1] if shape and len(shape) > 1 else max(rule.lengths)
        real = np.arange(length) < np.array(rule.lengths)[:, None]
        return real[:, ::-1] if rule.left else real
    for entry in entries:
        if rule.tensor is None:
            found = _as_padding_mask(entry, tokens) if is_mask(entry) else None
        else:
            found = _as_matrix(entry) if name_matches(entry, rule.tensor) else None
        if found is not None:
            return None if found.all() else found.astype(bool)
    return None


def spread_mask(real: Array | None, shape: Shape) -> Array | None:
    """A [batch, time] mask in a form that broadcasts to a tensor, if the tensor has those axes."""
    if real is None:
        return None
    batch, length = real.shape
    rest = len(shape) - 2
    if rest == 2 and shape[0] == batch and shape[2] == length:  # [batch, heads, time, ...]
        queries = real[:, None, :, None]
        return queries & real[:, None, None, :] if shape[3] == length else queries
    if shape[:2] == (batch, length):
        return real.reshape(batch, length, *[1] * rest)
    if shape[:2] == (length, batch):
        return real.T.reshape(length, batch, *[1] * rest)
    if shape[:1] == (batch * length,) and rest >= 0:
        return real.reshape(-1, *[1] * (rest + 1))
    if rest == 1 and (shape[0], shape[2]) == (batch, length):  # [batch, channels, time]
        return real[:, None, :]
    return None


def real_in(keep: Array | None) -> Array | None:
    """The [batch, time] mask that was spread over a tensor with those axes first."""
    is_padding = keep is not None and keep.ndim > 1 and keep.size == math.prod(keep.shape[:2])
    return keep.reshape(keep.shape[:2]) if keep is not None and is_padding else None


def _as_matrix(entry: Entry) -> Array | None:
    shape = entry.shape
    if (
        entry.absent
        or sketch_of(entry)
        or not entry.size
        or not shape
        or entry.size not in (shape[0] * shape[-1], shape[-1])
    ):
        return None
    return entry.read().reshape(-1, shape[-1]).astype(np.float64)


def _as_padding_mask(entry: Entry, tokens: Entry | None) -> Array | None:
    """A name only suggests a mask. The input confirms it, by being constant where it is padded."""
    name = entry.slot or entry.name
    if _OTHER_MASK.search(name) or (values := _as_matrix(entry)) is None:
        return None
    if (values < 0).any():  # Added to the scores, and so zero where tokens are real.
        readings: list[Array] = [values == 0]
    elif not np.isin(values, (0, 1)).all():
        return None
    elif _CONVENTION.search(name) or values.all():
        readings = [values == 1]
    else:
        readings = [values == 1, values == 0]
    # A row of nothing but padding fills a batch, but could also be a real one read the wrong way.
    readings = [r for r in readings if _is_padding(r) and (len(readings) == 1 or r.any(1).all())]
    if confirmed := [real for real in readings if _is_constant_outside(tokens, real)]:
        return confirmed[0]
    if not (_CONVENTION.search(name) or _LIKE_PADDING.search(name)):
        return readings[0] if readings and readings[0].all() else None
    # Most batches are as long as their longest row, and the others are padded on the right.
    return max(readings, key=lambda real: (real.all(axis=1).any(), real[:, 0].all()), default=None)


def _is_padding(real: Array) -> bool:
    """Padding leaves each row one run of tokens, which starts at one end."""
    is_one_run = (np.count_nonzero(np.diff(real, axis=1), axis=1) <= 1).all()
    is_causal = len(real) > 1 and np.array_equal(real, np.tri(len(real), dtype=bool))
    return bool(is_one_run and real.any() and not is_causal)


def _is_constant_outside(tokens: Entry | None, real: Array) -> bool:
    if tokens is None or sketch_of(tokens) or tokens.shape[:2] != real.shape:
        return False
    if tokens.size > LARGEST_READ or np.count_nonzero(~real) < 2:
        return False
    padding = View(tokens).read()[~real]
    return bool((padding == padding[0]).all())

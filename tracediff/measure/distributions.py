"""How far apart two sets of logits are as predictions."""

import numpy as np

from tracediff.measure.gathering import in_blocks
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array

_AT_ONCE = 1 << 18


def kl_divergence(reference: View, candidate: View, keep: Array | None = None) -> float:
    """KL(reference || candidate) of the softmax over the last axis, in nats, as a mean of rows."""
    length = max(reference.shape[-1] if reference.shape else 1, 1)
    mask = np.broadcast_to(True if keep is None else keep, reference.shape)
    sides, step = (reference.elements(), candidate.elements(), mask), max(_AT_ONCE // length, 1)
    total, rows = 0.0, 0
    for blocks in zip(*(in_blocks(side, step * length) for side in sides), strict=True):
        a, b, kept = (block.reshape(-1, length) for block in blocks)
        real = kept.any(axis=1)
        with np.errstate(all="ignore"):
            p, q = (_log_softmax(side[real], kept[real]) for side in (a, b))
            total += float(np.where(p > -np.inf, np.exp(p) * (p - q), 0.0).sum())
        rows += int(real.sum())
    return max(total / rows, 0.0) if rows else 0.0


def _log_softmax(rows: Array, keep: Array) -> Array:
    values = np.where(keep, rows.real.astype(np.float64), -np.inf)
    values -= values.max(axis=1, keepdims=True)
    logs: Array = values - np.log(np.exp(values).sum(axis=1, keepdims=True))
    return logs

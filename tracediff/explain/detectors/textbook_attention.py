"""Plain dot-product attention on one sequence, with the choices that ports get wrong."""

from dataclasses import dataclass

import numpy as np

from tracediff.trace.dtypes import Array


@dataclass(frozen=True, eq=False)
class Operands:
    """Each is [position, channel]. The keys and values may be those of another sequence."""

    queries: Array
    keys: Array
    values: Array
    real_queries: Array
    real_keys: Array
    """False at padding."""


@dataclass(frozen=True, eq=False)
class Attention:
    head_size: int
    scale: float
    ahead: int | None
    """How many later positions each one sees: 0 is causal, and None is all."""
    rope_base: float | None = None
    rope_interleaved: bool = False
    window: int | None = None
    masks_padding: bool = True
    softmax_axis: int = -1
    tiles_groups: bool = False
    """Whether shared key heads repeat as 0 1 0 1, not as 0 0 1 1."""
    bias: Array | None = None
    """Added to the scores, as [head, query, key]."""

    def __call__(self, given: Operands) -> Array:
        q, k, v = (
            x.reshape(len(x), -1, self.head_size).swapaxes(0, 1)
            for x in (given.queries, given.keys, given.values)
        )
        heads = np.arange(len(q))
        shared = heads % len(k) if self.tiles_groups else heads // (len(q) // len(k))
        scores = self._rotated(q) @ self._rotated(k)[shared].swapaxes(1, 2) * self.scale
        if self.bias is not None:
            scores += self.bias
        scores = np.where(self._visible(given), scores, -1e300)
        weights = np.exp(scores - scores.max(self.softmax_axis, keepdims=True))
        mixed: Array = weights / weights.sum(self.softmax_axis, keepdims=True) @ v[shared]
        return mixed.swapaxes(0, 1).reshape(given.queries.shape) * given.real_queries[:, None]

    def _visible(self, given: Operands) -> Array:
        lead = np.arange(len(given.keys)) - np.arange(len(given.queries))[:, None]
        ahead = np.inf if self.ahead is None else self.ahead
        visible: Array = (lead <= ahead) & (-lead < (self.window or np.inf))
        return visible & given.real_keys if self.masks_padding else visible

    def _rotated(self, x: Array) -> Array:
        if self.rope_base is None:
            return x
        half = self.head_size // 2
        angles = np.arange(x.shape[1])[:, None] * self.rope_base ** (-np.arange(half) / half)
        a, b = (
            (x[..., ::2], x[..., 1::2]) if self.rope_interleaved else (x[..., :half], x[..., half:])
        )
        cos, sin = np.cos(angles), np.sin(angles)
        # Queries and keys come out in the same order, which their product does not depend on.
        return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)

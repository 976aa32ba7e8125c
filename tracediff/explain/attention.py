"""Refits attention to each side from the queries, keys and values on which they agree.

Once the reference is reproduced, the one change that reproduces the candidate is the cause.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from tracediff.explain.axes import Axis
from tracediff.explain.case import Case, Cause, relative_error
from tracediff.explain.textbook_attention import Attention
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Role

_LONGEST = 48
_HEAD_SIZES = (64, 128, 32, 16, 8, 256, 96, 80, 48, 24, 12, 4)
_ROPE_BASES = (1e4, 1e5, 5e5, 1e6)
_POSITION = "position handling"

Operands = Sequence[Array]


def refitted(case: Case) -> Cause | None:
    ours, theirs = case.values
    if case.axes[:2] != [Axis.BATCH, Axis.POSITION] or ours.ndim < 3 or ours.shape[1] < 3:
        return None
    if ours.shape != case.ruling.pair.reference.shape:
        return None
    row = int(np.abs(theirs - ours).reshape(len(ours), -1).sum(1).argmax())
    ours, theirs = (side[row].reshape(side.shape[1], -1)[:_LONGEST] for side in (ours, theirs))
    real, error = ours.any(axis=1), relative_error(ours, theirs)
    close = min(max(case.allowed, 1e-4), 0.3 * error)
    for operands in _operands(case, row, ours.shape[1]):
        for fit in _textbook_forms(operands):
            if relative_error(fit(operands, real), ours) <= close:
                changes = [*_changes(fit, len(real)), _rescaled(fit, operands, real, theirs)]
                left = [relative_error(changed(operands, real), theirs) for changed, _ in changes]
                return (
                    changes[int(np.argmin(left))][1]
                    if min(left) <= max(close, 0.1 * error)
                    else None
                )
    return None


def _operands(case: Case, row: int, width: int) -> Iterator[Operands]:
    leading = case.values[0].shape[:2]
    projections = [
        ruling.pair.reference.read()[row, :_LONGEST]
        .astype(np.float64)
        .reshape(min(leading[1], _LONGEST), -1)
        for ruling in case.operands()
        if ruling.entry.role is Role.OUTPUT and ruling.pair.reference.shape[:2] == leading
    ][:3][::-1]
    if projections and (shared := projections[-1].shape[1] - width) > 0 and shared % 2 == 0:
        options: list[Operands] = [np.split(projections[-1], [width, width + shared // 2], axis=1)]
    else:
        options = list(permutations(projections, 3))
    for q, k, v in options:
        if q.shape[1] == width and k.shape == v.shape and width % k.shape[1] == 0:
            yield [np.nan_to_num(x) for x in (q, k, v)]


def _textbook_forms(operands: Operands) -> Iterator[Attention]:
    sizes = (size for size in _HEAD_SIZES if operands[1].shape[1] % size == 0)
    ropes = [(None, False), *product(_ROPE_BASES, (False, True))]
    for size, (base, interleaved), ahead in product(sizes, ropes, (0, None)):
        yield Attention(size, size**-0.5, ahead, base, interleaved)


def _changes(fit: Attention, length: int) -> Iterator[tuple[Attention, Cause]]:
    def found(kind: str, text: str, how: str, **change: object) -> tuple[Attention, Cause]:
        return replace(fit, **change), Cause(kind, text, _evidence(how))  # type: ignore[arg-type]

    for ahead, how in {
        None: "with no causal mask",
        0: "with a causal mask",
        1: "seeing one position ahead",
    }.items():
        yield found("mask", "the causal mask", how, ahead=ahead)
    yield found("mask", "the padding mask", "with the padding unmasked", masks_padding=False)
    yield found("softmax", "the softmax's axis", "with a softmax over queries", softmax_axis=-2)
    for window in range(1, length):
        yield found(
            "mask", "a sliding window in the mask", f"with a window of {window}", window=window
        )
    yield found(
        "heads",
        "the order of shared key and value heads",
        "with the groups tiled",
        tiles_groups=True,
    )
    if fit.rope_base is not None:
        pairing = "(i, i + d/2)" if fit.rope_interleaved else "(2i, 2i + 1)"
        yield found(
            "position",
            f"{_POSITION}: RoPE's pairing",
            f"rotating {pairing}",
            rope_interleaved=not fit.rope_interleaved,
        )
        yield found("position", f"{_POSITION}: no RoPE", "with no rotation", rope_base=None)
    for base in _ROPE_BASES:
        yield found(
            "position", f"{_POSITION}: RoPE's base", f"with a base of {base:g}", rope_base=base
        )


def _rescaled(
    fit: Attention, operands: Operands, real: Array, theirs: Array
) -> tuple[Attention, Cause]:
    def error(scale: float) -> float:
        return relative_error(replace(fit, scale=scale)(operands, real), theirs)

    best, reach = fit.scale, math.log(64)
    for _ in range(9):
        best, reach = min(best * np.exp(np.linspace(-reach, reach, 9)), key=error), reach / 4
    how = f"with a scale of {best:.3g}, not {fit.scale:.3g},"
    return replace(fit, scale=best), Cause(
        "attention scale", "the scale of the attention scores", _evidence(how)
    )


def _evidence(how: str) -> str:
    return f"recomputing attention {how} gives the candidate's result"

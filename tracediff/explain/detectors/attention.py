"""Refits attention to each side from the queries, keys and values on which they agree.

Once the reference is reproduced, the one change that reproduces the candidate is the cause.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, permutations, product

import numpy as np

from tracediff.align.model import Pair
from tracediff.explain.axes import Axis
from tracediff.explain.context import Cause, FaultContext, Kind, relative_error
from tracediff.explain.detectors.textbook_attention import Attention, Operands
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Role
from tracediff.trace.sketch import sketch_of

_LONGEST = 48
_MOST_PROJECTIONS = 3
_HEAD_SIZES = (64, 128, 32, 16, 8, 256, 96, 80, 48, 24, 12, 4)
_ROPE_BASES = (1e4, 1e5, 5e5, 1e6)
_POSITION = "position handling"


def refitted(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    if context.axes[:2] != [Axis.BATCH, Axis.POSITION] or ref.ndim < 3 or ref.shape[1] < 3:
        return None
    if ref.shape != context.ruling.pair.reference.shape:
        return None
    row = int(np.abs(cand - ref).reshape(len(ref), -1).sum(1).argmax())
    ref, cand = (side[row].reshape(side.shape[1], -1)[:_LONGEST] for side in (ref, cand))
    real, error = ref.any(axis=1), relative_error(ref, cand)
    close = min(max(context.allowed, 1e-4), 0.3 * error)
    biases = list(_biases(context, row))
    for operands in _operands(context, row, real, ref.shape[1]):
        for fit in _textbook_forms(operands, biases):
            if relative_error(fit(operands), ref) <= close:
                changes = [*_changes(fit, len(real)), _rescaled(fit, operands, cand)]
                left = [relative_error(changed(operands), cand) for changed, _ in changes]
                is_found = min(left) <= max(close, 0.1 * error)
                return changes[int(np.argmin(left))][1] if is_found else None
    return None


def _operands(context: FaultContext, row: int, real: Array, width: int) -> Iterator[Operands]:
    outputs = (r.pair for r in context.operands() if r.entry.role is Role.OUTPUT)
    sequences = (p for p in outputs if _is_sequence(p.reference.shape, context.values[0].shape))
    projections = [_row_of(pair, row) for pair in islice(sequences, _MOST_PROJECTIONS)][::-1]
    options = [(q, k, v, seen) for (q, _), (k, seen), (v, _) in permutations(projections, 3)]
    for fused, seen in projections[-1:]:
        if (shared := fused.shape[1] - width) > 0 and shared % 2 == 0:
            q, k, v = np.split(fused, [width, width + shared // 2], axis=1)
            options = [(q, k, v, seen)]
    for q, k, v, seen in options:
        if q.shape == (len(real), width) and k.shape == v.shape and width % k.shape[1] == 0:
            yield Operands(q, k, v, real, seen)


def _is_sequence(shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Whether a tensor begins with batch and position; in cross-attention, other positions."""
    return shape[:2] == result[:2] or (len(shape) == len(result) and shape[0] == result[0])


def _row_of(pair: Pair, row: int) -> tuple[Array, Array]:
    """One sequence as [position, channel], and which of its positions are real."""
    values = np.nan_to_num(pair.reference.read()[row, :_LONGEST].astype(np.float64))
    keep = np.broadcast_to(True if pair.keep is None else pair.keep, pair.reference.shape)
    length = len(values)
    return values.reshape(length, -1), keep[row, :length].reshape(length, -1)[:, 0]


def _biases(context: FaultContext, row: int) -> Iterator[Array]:
    """What the reference had in hand that has a value for each head, query and key."""
    trace, (batch, length) = context.judgement.alignment.reference, context.values[0].shape[:2]
    given = (
        trace.tensors_of(context.divergence.calls[0], Role.INPUT)
        if context.divergence.calls
        else ()
    )
    for entry in dict.fromkeys([*given, *(ruling.entry for ruling in context.operands())]):
        if entry.absent or dtype_named(entry.dtype).is_exact or sketch_of(entry):
            continue
        if len(entry.shape) == 3 and entry.shape[:2] == (length, length):
            bias = np.moveaxis(entry.read(), 2, 0)
        elif entry.shape[2:] == (length, length) and entry.shape[0] in (1, batch):
            bias = entry.read()[row % entry.shape[0]]
        else:
            continue
        if len(bias) > 1:  # With one value for all heads, it is only a mask.
            yield np.nan_to_num(bias[:, :_LONGEST, :_LONGEST].astype(np.float64))


def _textbook_forms(operands: Operands, biases: Sequence[Array]) -> Iterator[Attention]:
    (length, width), (seen, shared) = operands.queries.shape, operands.keys.shape
    sizes = (size for size in _HEAD_SIZES if shared % size == 0)
    for size, ahead in product(sizes, (0, None)):
        fitting = (bias for bias in biases if bias.shape == (width // size, length, seen))
        # Some models fold the scale into their weights.
        for bias, scale in product((None, *fitting), (size**-0.5, 1.0)):
            yield Attention(size, scale, ahead, bias=bias)
        for base, interleaved in product(_ROPE_BASES, (False, True)):
            yield Attention(size, size**-0.5, ahead, base, interleaved)


def _changes(fit: Attention, length: int) -> Iterator[tuple[Attention, Cause]]:
    def found(kind: Kind, text: str, how: str, **change: object) -> tuple[Attention, Cause]:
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
    if fit.bias is not None:
        text = f"{_POSITION}: the bias of the attention scores"
        yield found("position", text, "with no bias", bias=None)
        yield found("position", text, "with the bias transposed", bias=fit.bias.swapaxes(1, 2))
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


def _rescaled(fit: Attention, operands: Operands, cand: Array) -> tuple[Attention, Cause]:
    def error(scale: float) -> float:
        return relative_error(replace(fit, scale=scale)(operands), cand)

    best, reach = fit.scale, math.log(64)
    for _ in range(9):
        best, reach = min(best * np.exp(np.linspace(-reach, reach, 9)), key=error), reach / 4
    how = f"with a scale of {best:.3g}, not {fit.scale:.3g},"
    return replace(fit, scale=best), Cause(
        "attention_scale", "the scale of the attention scores", _evidence(how)
    )


def _evidence(how: str) -> str:
    return f"recomputing attention {how} gives the candidate's result"

"""Causes that leave the right values in the wrong places."""

from itertools import combinations, product

import numpy as np

from tracediff.align.model import Pair, weight_key
from tracediff.align.names import without_numbers
from tracediff.align.side import owner_key
from tracediff.explain.axes import Axis
from tracediff.explain.context import Cause, FaultContext, relative_error, values_of
from tracediff.measure.layouts import Permute
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_SHIFTS = (1, -1, 2, -2)
_GROSS = 0.1
_PERMUTATION = "a permutation (a layout, or an order of parts)"
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 256, 64


def transposed(context: FaultContext) -> Cause | None:
    ref = context.values[0]
    for a, b in combinations(range(ref.ndim), 2):
        if ref.shape[a] == ref.shape[b] > 1 and context.is_explained_by(ref.swapaxes(a, b)):
            return Cause("transpose", "a transpose", f"the two agree with axes {a} and {b} swapped")
    return None


def transposed_weight(context: FaultContext) -> Cause | None:
    """The difference between the two outputs is x (W - W^T), whatever the bias."""
    ref = context.values[0]
    if context.entry.role is not Role.OUTPUT or not ref.ndim:
        return None
    square, module = (ref.shape[-1],) * 2, (context.entry.root, context.entry.path)
    weights = [
        ruling
        for ruling in context.judgement.rulings
        if (ruling.entry.stage, ruling.entry.step) == (Stage.PARAMETERS, context.entry.step)
        and owner_key(weight_key(ruling.entry)) == module
        and ruling.pair.reference.shape == square
    ]
    for weight, operand in product(weights, context.operands()):
        matrix, given = values_of(weight.pair)[0], values_of(operand.pair)[0]
        if given.shape == ref.shape and matrix.shape == square:
            gap = given @ (matrix - matrix.T)
            if context.is_explained_by(ref + gap) or context.is_explained_by(ref - gap):
                evidence = (
                    f"the candidate's output is its input times {weight.entry.name} transposed"
                )
                return Cause("transpose", "a square weight used transposed", evidence)
    return None


def odd_layout(context: FaultContext) -> Cause | None:
    """The module's weight is laid out unlike all the port's other weights of its kind."""
    module = context.entry.root, context.entry.path
    weights = [pair for pair in context.judgement.alignment.weights if pair.is_measurable]
    for weight in weights if context.entry.role is Role.OUTPUT else ():
        shape = weight.reference.shape
        if owner_key(weight_key(weight.reference.entry)) == module and len(shape) > 1:
            kind = without_numbers(weight.candidate.entry.name)
            peers = (p for p in weights if without_numbers(p.candidate.entry.name) == kind)
            usual = {_permutations(p) for p in peers if p is not weight}
            if len(usual) == 1 and _permutations(weight) not in usual:
                evidence = (
                    f"{weight.candidate.entry.name} is laid out unlike its like in other layers"
                )
                return Cause("transpose", "a weight with its axes transposed", evidence)
    return None


def shifted(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    moves = [{axis: shift} for axis, shift in product(range(ref.ndim), _SHIFTS)]
    if Axis.HEIGHT in context.axes:
        axes = context.axes.index(Axis.HEIGHT), context.axes.index(Axis.WIDTH)
        moves += [dict.fromkeys(axes, shift) for shift in _SHIFTS]
    for move in moves if context.error > _GROSS else ():
        if any(ref.shape[axis] < 2 * abs(shift) + 2 for axis, shift in move.items()):
            continue
        # What is shifted in at an edge is anything at all, and may reach one cell further.
        inner = tuple(
            slice(abs(move[axis]), -abs(move[axis])) if axis in move else slice(None)
            for axis in range(ref.ndim)
        )
        rolled = np.roll(ref, list(move.values()), list(move))
        is_needed = relative_error(ref[inner], cand[inner]) > _GROSS
        if is_needed and relative_error(rolled[inner], cand[inner]) <= min(context.allowed, _GROSS):
            how = " and ".join(
                f"{shift:+} along {_name(context, axis)}" for axis, shift in move.items()
            )
            return Cause(
                "shift",
                "a shift (an offset index, or uneven padding)",
                f"equal after a shift of {how}",
            )
    return None


def permuted(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    if ref.size < 8 or context.error < _GROSS:
        return None
    # Two samples of one distribution also look alike once sorted, but far less so than this.
    limit = min(context.allowed / 2, 0.3 / np.sqrt(ref.size) if ref.size > 4096 else 0.01)
    once_sorted = relative_error(np.sort(ref, None), np.sort(cand, None))
    for axis in reversed(range(ref.ndim)) if once_sorted <= context.allowed else ():
        a, b = (np.moveaxis(side, axis, -1).reshape(-1, side.shape[axis]) for side in (ref, cand))
        if a.shape[1] > 1 and len(a) > 1 and _have_same_columns(a, b, context.allowed):
            evidence = f"the same values, in another order along {_name(context, axis)}"
            return Cause("permutation", _PERMUTATION, evidence)
    if once_sorted <= limit:
        evidence = "the same values, in another order"
        return Cause("permutation", _PERMUTATION, evidence)
    return None


def _permutations(pair: Pair) -> tuple[Permute, ...]:
    return tuple(step for step in pair.candidate.layout if isinstance(step, Permute))


def _have_same_columns(a: Array, b: Array, allowed: float) -> bool:
    """Whether the columns of b that are most out of place are all somewhere in a."""
    rows = np.random.default_rng(0).permutation(len(a))[:_SAMPLED_ROWS]
    a, b = a[rows], b[rows]
    gaps = np.linalg.norm(b - a, axis=0)
    moved = np.argsort(-gaps)[:_SAMPLED_COLUMNS]
    squares = (a**2).sum(0)[:, None] + (b[:, moved] ** 2).sum(0) - 2 * a.T @ b[:, moved]
    remaining = np.linalg.norm(np.sqrt(np.maximum(squares.min(0), 0)))
    rounding = max(allowed, 1e-6) * np.linalg.norm(b[:, moved])
    return len(a) >= 4 and bool(remaining <= min(rounding, 0.1 * np.linalg.norm(gaps[moved])))


def _name(context: FaultContext, axis: int) -> str:
    return f"axis {axis}" if context.axes[axis] is Axis.OTHER else f"the {context.axes[axis]}s"

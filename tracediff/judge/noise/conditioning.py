"""How much more than usual a piece of code magnifies the error that it is given.

Each estimate reads only tensors that agree, and the reference's size of the result. So a fault
cannot raise its own allowance.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations

import numpy as np

from tracediff.align.model import Pair
from tracediff.judge import tuning
from tracediff.judge.context import PairContext
from tracediff.judge.dataflow import Upstream
from tracediff.judge.model import Ruling
from tracediff.judge.noise.allowance import Noise, scale_error
from tracediff.judge.noise.rounding import error_of_sum
from tracediff.measure.floats import LARGEST_READ, finite_floats
from tracediff.measure.layouts import Shape
from tracediff.measure.measurement import Measurement, Rows
from tracediff.measure.values import known_values
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Entry, Role


def gain(context: PairContext) -> float:
    """The largest of the estimates below, less what an ordinary allowance already covers."""
    pair, measured, upstream = context.pair, context.measured, context.upstream
    rulings = (r for r in _of_this_run(pair, upstream.frame.rulings) if r.status.agrees)
    operands = [r for r in rulings if r.pair.is_measurable and not r.pair.reference.dtype.is_exact]
    picks = _picks_from_stack(upstream)
    # What weighs each pick is no operand of the matrices.
    operands = [ruling for ruling in operands if ruling.pair.reference.shape not in picks]
    if not (operands and pair.is_measurable and measured.reference_size):
        return 1.0
    if pair.reference.entry.checksum in {ruling.entry.checksum for ruling in operands} - {None}:
        return 1.0  # It was only handed on.
    is_large = measured.elements >= tuning.LEAST_ELEMENTS_FOR_SCALE
    if is_large and scale_error(measured) > tuning.LEAST_FACTOR_SHARE * measured.relative_error:
        return 1.0  # Magnified rounding differs from element to element, and this is one factor.
    alike = [r for r in operands if r.pair.reference.shape == pair.reference.shape][
        -tuning.MOST_OPERANDS :
    ]
    estimates = (
        _few_sums(measured, operands),
        # A lone row's error may all lie along what a matrix's rows share, and be a rare draw.
        _products(pair, measured, operands, upstream)
        / min(measured.row_count or 1, tuning.COVERED_GAIN),
        _scores(pair, operands) / tuning.COVERED_GAIN,
        _difference(pair, measured, alike) / tuning.COVERED_GAIN,
        _rectification(pair, measured, alike) / tuning.COVERED_GAIN,
        _centring(operands[-1]) / tuning.COVERED_GAIN,
    )
    return min(max(1.0, *estimates), tuning.MOST_CONDITIONING)


def gain_in_small_rows(measured: Measurement) -> Noise:
    """The gain if every row had the usual row's absolute error, as one whose terms cancel has."""
    sizes = measured.rows.sizes[measured.rows.sizes > 0]
    if not sizes.size:
        return Noise()
    even = Rows.of(np.full(sizes.shape, np.median(sizes)), sizes)
    return Noise(even.typical, even.worst)


def summation_error(context: PairContext) -> float:
    """What a plain float32 loop loses over the longest sum that this code can have made."""
    operands = [r.entry for r in context.upstream.frame.rulings[-1:] if r.entry.size]
    if not (operands and context.pair.reference.size):
        return 0.0
    terms = max([operands[0].size // context.entry.size, *operands[0].shape[-1:]])
    # A mean, a norm or a softmax adds terms of one sign. A matrix product does not.
    has_matrix = any(len(weight.entry.shape) > 1 for weight in context.upstream.weights)
    return error_of_sum(terms, has_one_sign=not has_matrix)


def _of_this_run(pair: Pair, rulings: Sequence[Ruling]) -> list[Ruling]:
    """The rulings of the candidate's run that made a pair, where it takes a token at a time."""
    made = pair.candidate.entry
    latest: dict[Hashable, Entry] = {(pair.reference.entry, made.name): made}
    for ref, cand in (ruling.pair.entries for ruling in rulings):
        known = latest.setdefault((ref, cand.name), cand)
        latest[ref, cand.name] = cand if known.id < cand.id <= made.id else known
    wanted = set(latest.values())
    return [ruling for ruling in rulings if ruling.pair.candidate.entry in wanted]


def _picks_from_stack(upstream: Upstream) -> set[Shape]:
    """The shapes of the indices by which a call chooses among its matrices, as among experts."""
    if not any(len(weight.entry.shape[1:]) == 2 for weight in upstream.weights):
        return set()
    given = (r.pair.reference for r in upstream.frame.rulings if r.entry.role is Role.INPUT)
    return {view.shape for view in given if view.dtype.kind == "integer"}


def _few_sums(measured: Measurement, operands: Sequence[Ruling]) -> float:
    """The gain of a few sums: all n come out c times too small with a chance of about c**-n."""
    by_chance: float = tuning.MOST_CONDITIONING ** (1 / max(measured.elements, 1))
    return min(operands[-1].measurement.reference_size / measured.reference_size, by_chance)


def _products(
    pair: Pair, measured: Measurement, operands: Sequence[Ruling], upstream: Upstream
) -> float:
    """The gain of a matrix product, whose terms' errors add up even where the terms cancel."""
    matrices = [weight for weight in upstream.weights if len(weight.entry.shape) > 1]
    if pair.reference.entry.role is not Role.OUTPUT or len(matrices) != 1:
        return 1.0
    [matrix] = matrices
    widths = set(matrix.pair.reference.shape) & set(pair.reference.shape)
    terms = matrix.pair.reference.size / max(widths, default=matrix.pair.reference.size)
    if _picks_from_stack(upstream):
        terms /= matrix.pair.reference.shape[0]
    uncancelled = matrix.measurement.reference_size * operands[-1].measurement.reference_size
    return uncancelled * math.sqrt(terms) / measured.reference_size


def _scores(pair: Pair, operands: Sequence[Ruling]) -> float:
    """The gain of attention, whose softmax makes the scores' absolute error a relative one.

    Attention is known by three projections, two of them of one input; or by one that is wider.
    """
    entry = pair.reference.entry
    outputs = [ruling for ruling in operands if ruling.entry.role is Role.OUTPUT]
    children = {ruling.entry.call for ruling in outputs}
    inputs = {
        r.entry.call: r.entry.checksum for r in reversed(operands) if r.entry.call in children
    }
    # A result that was handed on to another module is not what this code multiplies.
    unused = [ruling for ruling in outputs if ruling.entry.checksum not in inputs.values()]
    is_fused = (
        entry.role is Role.INPUT
        and bool(unused)
        and unused[0].entry.size > tuning.LEAST_FUSED_WIDTH * entry.size
    )
    sharing = max(Counter(inputs.values()).values(), default=0)
    # The two branches of a residual block share an input too, but are long, and end in its result.
    shares_input = sharing > (
        2 if entry.role is Role.OUTPUT and len(children) > tuning.MOST_CALLS_IN_ATTENTION else 1
    )
    is_attention = is_fused or (shares_input and len({r.entry.call for r in unused}) > 2)
    sizes = sorted((ruling.measurement.reference_size for ruling in unused), reverse=True)
    return math.prod((sizes * 2)[:2]) if is_attention else 1.0


def _difference(pair: Pair, measured: Measurement, alike: Sequence[Ruling]) -> float:
    """The gain of two operands that nearly cancel, and leave their error in a small result."""
    large = [
        r
        for r in alike
        if r.measurement.reference_size > tuning.COVERED_GAIN * measured.reference_size
    ]
    for a, b in combinations(large, 2) if pair.reference.size <= LARGEST_READ else ():
        x, y = map(finite_floats, known_values(_whole_side(a), _whole_side(b)))
        remainder = min(_size(x - y), _size(x + y))
        if remainder and math.isclose(
            remainder, measured.reference_size, rel_tol=tuning.MOST_REMAINDER_ERROR
        ):
            return a.measurement.reference_size / measured.reference_size
    return 1.0


def _rectification(pair: Pair, measured: Measurement, alike: Sequence[Ruling]) -> float:
    """The gain of a ReLU on a mostly negative input: its output is small, but has that error."""
    if not alike or pair.reference.size > LARGEST_READ:
        return 1.0
    live = np.mean(known_values(pair.reference)[0] != 0)
    given = alike[-1].measurement.reference_size
    return given / measured.reference_size if live < tuning.MOST_LIVE_SHARE else 1.0


def _centring(operand: Ruling) -> float:
    """The gain of a norm or a softmax, which takes away a common part, but not its error."""
    if operand.pair.reference.size > LARGEST_READ or len(operand.pair.reference.shape) < 2:
        return 1.0
    values = finite_floats(*known_values(_whole_side(operand)))
    axes = set(range(values.ndim))
    options = [{values.ndim - 1}, axes - {values.ndim - 1}, axes - {1}]
    spreads = [
        _size(values - values.mean(tuple(over), keepdims=True))
        for over in options
        if math.prod(values.shape[axis] for axis in over) >= tuning.LEAST_FOR_PATTERN
    ]
    spread = min(spreads, default=0.0)
    return _size(values) / spread if spread else 1.0


def _whole_side(ruling: Ruling) -> View:
    """The side of an agreeing pair of which more is known."""
    pair = ruling.pair
    return pair.candidate if pair.reference.is_sampled else pair.reference


def _size(values: Array) -> float:
    return float(np.linalg.norm(values)) / math.sqrt(values.size or 1)

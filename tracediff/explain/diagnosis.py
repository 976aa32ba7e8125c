"""Asks each detector in turn. The first that finds evidence names the cause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import cast

import numpy as np

from tracediff.explain.context import Cause, FaultContext, Kind
from tracediff.explain.detectors import (
    activations,
    arithmetic,
    attention,
    dequantizers,
    folding,
    given,
    inputs,
    normalisations,
    operations,
    optimizers,
    positions,
    precision,
    ranks,
    rearrangements,
    settings,
    token_losses,
    training,
)
from tracediff.explain.detectors.quantizers import cause_in_quantizer
from tracediff.explain.lines import BlamedLines, blamed_lines
from tracediff.explain.location import locate
from tracediff.explain.quantized_context import Block, QuantizedContext
from tracediff.explain.regions import region_of
from tracediff.explain.wording import check_text, draw_text
from tracediff.judge.model import Divergence, Judgement, Quantity
from tracediff.trace.operations import Graph
from tracediff.trace.sketch import SketchedError

Detector = Callable[[FaultContext], Cause | None]


class Needs(IntEnum):
    """How much of the pair a detector must be able to see."""

    NOTHING = auto()
    SETTINGS = auto()
    """Two tensors of one shape, whose values it does not read."""
    A_SAMPLE = auto()
    """It asks nothing about an element's place, so a sketch will do."""
    VALUES = auto()


# The narrower explanations come first.
_DETECTORS: Sequence[tuple[Detector, Needs]] = (
    (inputs.other_shape, Needs.NOTHING),
    (given.unloaded_weight, Needs.NOTHING),
    (given.wrong_shape, Needs.NOTHING),
    (operations.sampling, Needs.NOTHING),
    (precision.non_finite, Needs.NOTHING),
    (precision.lost_in_half_precision, Needs.NOTHING),
    (operations.inner_value, Needs.NOTHING),
    (training.missing_gradient, Needs.NOTHING),
    (settings.wrong_setting, Needs.NOTHING),
    (ranks.missing_reduction, Needs.A_SAMPLE),
    (ranks.summed_for_averaged, Needs.A_SAMPLE),
    (ranks.bias_on_every_rank, Needs.VALUES),
    (inputs.different_inputs, Needs.SETTINGS),
    (dequantizers.misread_bytes, Needs.VALUES),
    (optimizers.lost_update, Needs.A_SAMPLE),
    (optimizers.optimizer_settings, Needs.SETTINGS),
    (optimizers.clipping, Needs.A_SAMPLE),
    (optimizers.fitted_update, Needs.A_SAMPLE),
    (optimizers.another_step, Needs.SETTINGS),
    (optimizers.decay_in_state, Needs.A_SAMPLE),
    (training.undivided_loss, Needs.SETTINGS),
    (training.loss_reduction, Needs.VALUES),
    (token_losses.counted_tokens, Needs.VALUES),
    (optimizers.running_statistic, Needs.VALUES),
    (folding.folded_eps, Needs.VALUES),
    (given.swapped_weight, Needs.VALUES),
    (given.crossed_weights, Needs.SETTINGS),
    (precision.rounded_values, Needs.A_SAMPLE),
    (folding.other_table, Needs.VALUES),
    (given.missing_weight, Needs.SETTINGS),
    (positions.unwritten_rows, Needs.VALUES),
    (activations.variant, Needs.A_SAMPLE),
    (training.accumulated_gradient, Needs.A_SAMPLE),
    (normalisations.variant, Needs.VALUES),
    (normalisations.eps, Needs.VALUES),
    (arithmetic.factor_or_offset, Needs.A_SAMPLE),
    (arithmetic.missing_term, Needs.A_SAMPLE),
    (arithmetic.scaled_branch, Needs.A_SAMPLE),
    (attention.refitted, Needs.VALUES),
    (rearrangements.transposed, Needs.VALUES),
    (rearrangements.transposed_weight, Needs.VALUES),
    (rearrangements.odd_layout, Needs.VALUES),
    (rearrangements.shifted, Needs.VALUES),
    (rearrangements.permuted, Needs.VALUES),
    (arithmetic.clamp, Needs.A_SAMPLE),
    (positions.borders, Needs.VALUES),
    (settings.uneven_padding, Needs.SETTINGS),
    (positions.cached_decoding, Needs.VALUES),
    (positions.mask_or_position, Needs.VALUES),
    (arithmetic.factor_or_offset_along_axis, Needs.VALUES),
    (operations.other_operations, Needs.SETTINGS),
    (settings.differing_setting, Needs.SETTINGS),
    (precision.rounded_operands, Needs.VALUES),
    (ranks.disagreeing_replicas, Needs.SETTINGS),
    (given.unrelated_weight, Needs.A_SAMPLE),
)

_OF_SETTINGS = (Quantity.EPS, Quantity.DROPOUT, Quantity.SETTING)


@dataclass(frozen=True)
class Diagnosis:
    where: str | None
    cause: Cause | None
    block: Block | None = None
    ranks: tuple[int, ...] = ()
    lines: BlamedLines = field(default_factory=BlamedLines)


def diagnose(divergence: Divergence, judgement: Judgement, graphs: Sequence[Graph]) -> Diagnosis:
    ruling = divergence.origin or divergence.ruling
    with np.errstate(all="ignore"):
        region = region_of(ruling, judgement, graphs)
    found = _diagnosis(FaultContext(divergence, judgement, region))
    if judgement.alignment.candidate.dumped_at:
        return found  # Any of the lines between two dumps may be at fault.
    return replace(found, lines=blamed_lines(ruling, judgement, graphs, region, found.cause))


def _diagnosis(context: FaultContext) -> Diagnosis:
    ruling = context.ruling
    if ruling.draw:
        return Diagnosis(
            None, Cause("random", "a random draw, such as dropout", draw_text(ruling.draw))
        )
    if ruling.check.quantity in (Quantity.FINITE, Quantity.NONZERO):
        rule = cast(Kind, ruling.check.quantity.value)
        return Diagnosis(None, Cause(rule, "a sanity rule", check_text(ruling.check)))
    if quantized := QuantizedContext.of(context):
        with np.errstate(all="ignore"):
            return Diagnosis(None, cause_in_quantizer(quantized), quantized.first_block())
    with np.errstate(all="ignore"):
        at_hand = _at_hand(context)
        has_values = at_hand > Needs.NOTHING
        detectors = (detect for detect, needs in _DETECTORS if needs <= at_hand)
        cause = next(filter(None, (_cause_by(detect, context) for detect in detectors)), None)
        if (
            cause
            and cause.kind not in ("setting", "eps")
            and (odd := settings.odd_setting(context))
        ):
            cause = replace(cause, evidence=f"{cause.evidence}; {odd}")
        is_in_values = has_values and ruling.check.quantity not in _OF_SETTINGS
        is_in_values &= ruling.inner is None
        where = locate(context) if is_in_values else None
        return Diagnosis(where, cause, ranks=ranks.ranks_at_fault(context) if has_values else ())


def _at_hand(context: FaultContext) -> Needs:
    pair = context.ruling.pair
    if not (pair.is_measurable and pair.reference.size):
        return Needs.NOTHING
    if not pair.is_sampled:
        return Needs.VALUES
    # A sample that misses the difference would be explained by anything.
    is_shown = context.error > context.ruling.measurement.relative_error / 4
    return Needs.A_SAMPLE if is_shown else Needs.SETTINGS


def _cause_by(detect: Detector, context: FaultContext) -> Cause | None:
    """A detector that would need the whole of a sketched tensor finds nothing."""
    try:
        return detect(context)
    except SketchedError:
        return None

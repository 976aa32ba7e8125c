"""Asks each detector in turn. The first that finds evidence names the cause."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracediff.explain import (
    activations,
    arithmetic,
    attention,
    dequantizers,
    given,
    normalisations,
    optimizers,
    positions,
    precision,
    ranks,
    rearrangements,
    settings,
    token_losses,
    training,
)
from tracediff.explain.case import Case, Cause
from tracediff.explain.location import locate
from tracediff.explain.quantized_case import Block, QuantizedCase
from tracediff.explain.quantizers import cause_in_quantizer
from tracediff.judge.model import Fault, Judgement, Status
from tracediff.judge.sanity import SANITY_RULES
from tracediff.trace.sketch import SketchedError

Detector = Callable[[Case], Cause | None]

_WITHOUT_VALUES: Sequence[Detector] = (
    given.wrong_shape,
    precision.non_finite,
    training.missing_gradient,
    settings.wrong_eps,
)
# The narrower explanations come first.
_FROM_VALUES: Sequence[Detector] = (
    ranks.missing_reduction,
    ranks.summed_for_averaged,
    ranks.bias_on_every_rank,
    given.different_inputs,
    dequantizers.misread_bytes,
    optimizers.lost_update,
    optimizers.optimizer_settings,
    optimizers.fitted_update,
    optimizers.another_step,
    optimizers.decay_in_state,
    training.loss_reduction,
    token_losses.counted_tokens,
    optimizers.running_statistic,
    given.swapped_weight,
    precision.rounded_values,
    given.missing_weight,
    positions.unwritten_rows,
    activations.variant,
    training.accumulated_gradient,
    normalisations.variant,
    normalisations.eps,
    arithmetic.factor_or_offset,
    arithmetic.missing_term,
    arithmetic.scaled_branch,
    attention.refitted,
    rearrangements.transposed,
    rearrangements.transposed_weight,
    rearrangements.odd_layout,
    rearrangements.shifted,
    rearrangements.permuted,
    arithmetic.clamp,
    positions.borders,
    settings.uneven_padding,
    positions.cached_decoding,
    positions.mask_or_position,
    arithmetic.factor_or_offset_along_axis,
    settings.differing_setting,
    precision.rounded_operands,
    ranks.disagreeing_replicas,
    given.unrelated_weight,
)
# These ask nothing about an element's place, so a sketch's sample will do.
_FROM_A_SAMPLE: Sequence[Detector] = (
    optimizers.lost_update,
    optimizers.fitted_update,
    optimizers.decay_in_state,
    precision.rounded_values,
    activations.variant,
    training.accumulated_gradient,
    arithmetic.factor_or_offset,
    arithmetic.missing_term,
    arithmetic.scaled_branch,
    arithmetic.clamp,
    ranks.missing_reduction,
    ranks.summed_for_averaged,
    given.unrelated_weight,
)
_FROM_SETTINGS: Sequence[Detector] = (
    given.different_inputs,
    optimizers.optimizer_settings,
    optimizers.another_step,
    given.missing_weight,
    settings.uneven_padding,
    settings.differing_setting,
    ranks.disagreeing_replicas,
)


@dataclass(frozen=True)
class Diagnosis:
    where: str | None
    cause: Cause | None
    block: Block | None = None
    ranks: tuple[int, ...] = ()


def diagnose(fault: Fault, judgement: Judgement) -> Diagnosis:
    ruling, case = fault.ruling, Case(fault, judgement)
    if ruling.status is Status.INCONCLUSIVE:
        return Diagnosis(None, Cause("random", "a random draw, such as dropout", ruling.reason))
    if ruling.check.quantity in SANITY_RULES:
        return Diagnosis(None, Cause(ruling.check.quantity, "a sanity rule", str(ruling.check)))
    if quantized := QuantizedCase.of(case):
        with np.errstate(all="ignore"):
            return Diagnosis(None, cause_in_quantizer(quantized), quantized.first_block())
    has_values = ruling.pair.is_measurable and ruling.pair.reference.size > 0
    with np.errstate(all="ignore"):
        detectors = [*_WITHOUT_VALUES, *(_from_values(case) if has_values else ())]
        cause = next(filter(None, (_cause_by(detect, case) for detect in detectors)), None)
        if cause and cause.kind not in ("setting", "eps") and (odd := settings.odd_one_out(case)):
            cause = replace(cause, evidence=f"{cause.evidence}; {odd}")
        is_in_values = has_values and not (cause and cause.kind == "eps")
        where = locate(case) if is_in_values else None
        return Diagnosis(where, cause, ranks=ranks.ranks_at_fault(case) if has_values else ())


def _from_values(case: Case) -> Sequence[Detector]:
    if not case.ruling.pair.is_sketched:
        return _FROM_VALUES
    # A sample that misses the difference would be explained by anything.
    is_shown = case.error > case.ruling.measurement.relative_error / 4
    usable = {*_FROM_SETTINGS, *(_FROM_A_SAMPLE if is_shown else ())}
    return [detect for detect in _FROM_VALUES if detect in usable]


def _cause_by(detect: Detector, case: Case) -> Cause | None:
    """A detector that would need the whole of a sketched tensor finds nothing."""
    try:
        return detect(case)
    except SketchedError:
        return None

"""Decides which experiments a comparison needs, and whether they can run."""

from tracediff.judge import tuning
from tracediff.judge.context import GIVEN
from tracediff.judge.model import Judgement, Problem, Quantity, Ruling, Status, Verdict
from tracediff.judge.noise.allowance import TermName
from tracediff.judge.noise.precision import BFLOAT16_EPS, coarsest_eps, is_low
from tracediff.report.figures.predictions import differs_in_quantization
from tracediff.report.findings import Findings
from tracediff.trace.model import Role, Trace
from tracediff.trace.stages import Stage

_NEVER_ROUNDING = (
    Quantity.SHAPE,
    Quantity.DTYPE,
    Quantity.EPS,
    Quantity.DROPOUT,
    Quantity.SETTING,
    Quantity.FINITE,
    Quantity.NONZERO,
)


def precision_of(judgement: Judgement) -> float:
    """The coarsest precision that either side ran in."""
    return max(map(coarsest_eps, judgement.alignment.traces))


def needs_replay(judgement: Judgement) -> bool:
    """Whether rounding or quantisation could explain the verdict, be it a pass or a failure."""
    is_half = is_low(precision_of(judgement))
    if judgement.verdict is Verdict.FAIL:
        return is_half and _may_all_be_rounding(judgement)
    return is_half or differs_in_quantization(judgement)


def needs_text_test(findings: Findings) -> bool:
    """Whether texts or numbers differ that would fail, if they followed from the model."""
    return bool(findings.unproven) and findings.verdict is not Verdict.FAIL


def needs_noise(findings: Findings) -> bool:
    """Whether measured noise could account for a difference, or must vouch for an estimated gain.

    In float32 that is only a small difference, or one that a training may have magnified.
    """
    judgement = findings.judgement
    if judgement.is_noise_measured:
        return False
    if judgement.verdict is Verdict.PASS:
        return any(map(_passes_by_a_gain, judgement.rulings))
    if judgement.verdict is Verdict.INCONCLUSIVE and _is_open_for_an_estimate(judgement):
        return True
    if not _may_all_be_rounding(judgement):
        return False
    if any(divergence.ruling.draw for divergence in judgement.divergences):
        return False
    if is_low(precision_of(judgement)):
        return not any(d.ruling.measurement.unequal_non_finite for d in judgement.divergences)
    return all(_may_be_float32_rounding(x.ruling, found.cause) for x, found in findings.faults)


def _may_be_float32_rounding(ruling: Ruling, cause: str | None) -> bool:
    if ruling.entry.step or ruling.entry.stage is Stage.GRADIENTS:
        return cause is None or ruling.check.share <= tuning.SAME_LOGIC_GAIN
    return cause is None and ruling.measurement.typical_row < BFLOAT16_EPS**2


def _is_open_for_an_estimate(judgement: Judgement) -> bool:
    is_estimated = any(gap.problem is Problem.ONLY_ESTIMATED for gap in judgement.gaps)
    return is_estimated or any(divergence.ruling.doubt for divergence in judgement.divergences)


def _passes_by_a_gain(ruling: Ruling) -> bool:
    """Whether only its estimated conditioning lets a pair in half precision pass."""
    check = ruling.checks[0]
    if not (is_low(ruling.eps) and ruling.status is Status.PASS and check.allowance):
        return False
    gains = (term.value for term in check.terms if term.name is TermName.CONDITIONING)
    return check.share * max(gains, default=1.0) > 1


def _may_all_be_rounding(judgement: Judgement) -> bool:
    """Whether there are differences, and none starts where rounding has no say."""
    if any(gap.verdict is Verdict.FAIL for gap in judgement.gaps) or not judgement.divergences:
        return False
    return all(_may_be_rounding(divergence.ruling) for divergence in judgement.divergences)


def _may_be_rounding(ruling: Ruling) -> bool:
    entry = ruling.entry
    is_computed_input = entry.stage is Stage.INPUTS and entry.origin is not None
    is_copied = entry.stage in GIVEN and not (entry.step or is_computed_input)
    if ruling.tolerance.is_explicit or entry.role is Role.SETTING:
        return False
    return not (is_copied and ruling.doubt is None) and ruling.check.quantity not in _NEVER_ROUNDING


def needs_following(judgement: Judgement) -> bool:
    """Whether the reference must be fed the candidate's values, as a graph cannot be fed."""
    reference, candidate = judgement.alignment.reference, judgement.alignment.candidate
    can_follow = candidate.runs_graphs and not reference.runs_graphs and reference.ranks == 1
    # A folded layer has no value to give the norm after it.
    return can_follow and not judgement.alignment.folded and differs_in_quantization(judgement)


def obstacle_to_replay(reference: Trace, candidate: Trace) -> str | None:
    """Why no replay is possible, if none is."""
    if reference.runs_graphs or candidate.runs_graphs:
        return "a runtime's graph cannot be fed"
    if max(reference.ranks, candidate.ranks) > 1:
        return "a replay feeds only one process"
    return None if reference.calls and candidate.calls else "there are no modules to feed"

"""Takes the noise from a baseline: the reference, recorded again at another precision."""

from collections.abc import Collection

from tracediff.align.aligner import align
from tracediff.config.settings import Config
from tracediff.errors import TracediffError
from tracediff.explain.wording import check_text
from tracediff.judge.context import GIVEN
from tracediff.judge.judging import judge
from tracediff.judge.model import Judgement, Quantity, Ruling, Status
from tracediff.judge.noise.measured import Experiments, MeasuredNoise, largest_errors
from tracediff.judge.noise.precision import BFLOAT16_EPS
from tracediff.judge.noise.rounding import after_whole_model
from tracediff.report.content.wording import gap_text
from tracediff.trace.model import Trace
from tracediff.trace.stages import COMPUTED, Stage

_MOST_EXCESS = 3
"""A baseline that is this many times beyond its allowance has a fault."""


def noise_shown_by(
    baseline: Trace, reference: Trace, config: Config, stages: Collection[Stage]
) -> MeasuredNoise:
    """Raises if the baseline differs from the reference by more than its precision."""
    # It is the reference's own code, so the rules for the candidate's names do not apply.
    plain = Config(stages=config.stages, mask=config.mask, strict=False)
    judgement = judge(align(reference, baseline, plain), plain, stages, Experiments())
    seen = ((ruling.pair, ruling.measurement, ruling.eps) for ruling in judgement.rulings)
    noise = MeasuredNoise(largest_errors(seen))
    if objection := _objection_to(judgement, noise):
        raise TracediffError(
            f"{objection}. Record the reference again, with only its precision changed."
        )
    return noise


def _objection_to(judgement: Judgement, noise: MeasuredNoise) -> str | None:
    """Why a trace is no baseline, from its comparison with the reference."""
    path = judgement.alignment.candidate.path
    for ruling in judgement.rulings:
        if ruling.entry.stage in GIVEN and ruling.status is Status.FAIL:
            return f"the baseline {path} has another {ruling.entry.name!r}"
        if _is_beyond_any_precision(ruling):
            return (
                f"the baseline {path} differs from the reference by more than any precision "
                f"explains, in {ruling.entry.name!r}: {check_text(ruling.check)}"
            )
    if judgement.gaps:
        return f"cannot use {path} as a baseline: {gap_text(judgement.gaps[0])}"
    return None if noise else f"cannot use {path} as a baseline: it equals the reference"


def _is_beyond_any_precision(ruling: Ruling) -> bool:
    """Whether a baseline's tensor shows a fault, which would then excuse the same in a candidate.

    A baseline may exceed the estimates by a fair amount, since that is its use.
    """
    check = ruling.checks[0]
    is_first_pass = ruling.entry.stage in COMPUTED and not ruling.entry.step
    if not (is_first_pass and ruling.status is Status.FAIL and check.quantity is Quantity.ERROR):
        return False
    coarsest = after_whole_model(BFLOAT16_EPS).limit.typical
    return check.observed > max(coarsest, _MOST_EXCESS * check.allowed)

"""Calibrates allowances with a baseline: the reference, run again at another precision."""

from dataclasses import dataclass, field

from tracediff.align.model import Pair
from tracediff.errors import TracediffError
from tracediff.judge.model import Judgement, Ruling, Status
from tracediff.judge.rounding.noise import ERROR, Noise, after_many_calls, least_noise
from tracediff.judge.rounding.precision import BFLOAT16_EPS, Precisions, is_low
from tracediff.trace.model import Trace
from tracediff.trace.stages import Stage

_LEAST = Noise(2.5, 3, 3)
_MOST = Noise(4, 6, 8)


@dataclass(frozen=True)
class Baseline:
    in_eps: dict[int, Noise] = field(default_factory=dict)
    """For an entry of the reference, the baseline's error in units of its rounding step."""

    @classmethod
    def of(cls, judgement: Judgement) -> "Baseline":
        path = judgement.alignment.candidate.path
        way_out = "Record the reference again, with only its precision changed."
        for ruling in judgement.rulings:
            is_given = ruling.entry.stage in (Stage.INPUTS, Stage.PARAMETERS)
            if is_given and ruling.status is Status.FAIL:
                raise TracediffError(
                    f"the baseline {path} has another {ruling.entry.name!r}. {way_out}"
                )
            if _is_no_rounding(ruling):
                raise TracediffError(
                    f"the baseline {path} differs from the reference by more than any precision "
                    f"explains, in {ruling.entry.name!r}: {ruling.check}. {way_out}"
                )
        precisions = Precisions(judgement.alignment)
        in_eps = {
            ruling.entry.id: Noise.seen_in(ruling.measurement) * (1 / eps)
            for ruling in judgement.rulings
            if (eps := precisions.of(ruling.pair)) and ruling.measurement.error_size
        }
        if judgement.gaps or not in_eps:
            problem = judgement.gaps[0].problem if judgement.gaps else "it equals the reference"
            raise TracediffError(f"cannot use {path} as a baseline: {problem}. {way_out}")
        return cls(in_eps)

    @classmethod
    def stored_in(cls, reference: Trace) -> "Baseline":
        """What `tracediff archive --baseline` kept. Empty for any other trace."""
        return cls({entry.id: Noise(*entry.noise) for entry in reference if entry.noise})

    def at_least(self, pair: Pair, eps: float) -> Noise:
        """What a tensor must be allowed, since the reference's own code loses that much."""
        return self.in_eps.get(pair.reference.entry.id, Noise()) * eps * _LEAST

    def at_most(self, pair: Pair, eps: float) -> Noise | None:
        seen = self.in_eps.get(pair.reference.entry.id)
        return seen and (seen * eps | least_noise(eps) * (1 if is_low(eps) else 4)) * _MOST


def _is_no_rounding(ruling: Ruling) -> bool:
    """A baseline may exceed the estimates, which is its use. A faulty one would excuse a bug."""
    check = ruling.checks[0]
    is_first_pass = (
        ruling.entry.stage in (Stage.ACTIVATIONS, Stage.LOGITS) and not ruling.entry.step
    )
    limit = max(after_many_calls(BFLOAT16_EPS).typical, 3 * check.allowed)
    is_origin = ruling.status is Status.FAIL and check.quantity == ERROR
    return is_first_pass and is_origin and check.observed > limit

"""A baseline: the error that the reference's own code showed when run at another precision."""

from dataclasses import dataclass, field

from tracediff.judge import tuning
from tracediff.judge.model import Judgement, Quantity, Ruling, Status
from tracediff.judge.noise.allowance import Allowance, Noise, TermName, term
from tracediff.judge.noise.precision import BFLOAT16_EPS, Precisions, is_low
from tracediff.judge.noise.rounding import after_whole_model, least_noise
from tracediff.trace.model import Entry, Trace
from tracediff.trace.stages import COMPUTED


@dataclass(frozen=True)
class Baseline:
    """The measured error of each tensor of the reference. It is empty if there is no baseline."""

    in_eps: dict[int, Noise] = field(default_factory=dict)
    """By the entry's id, in units of the baseline's precision."""

    @classmethod
    def of(cls, judgement: Judgement) -> "Baseline":
        """From the comparison of a reference with its baseline."""
        precisions = Precisions(judgement.alignment)
        return cls(
            {
                ruling.entry.id: Noise.seen_in(ruling.measurement) * (1 / eps)
                for ruling in judgement.rulings
                if (eps := precisions.of(ruling.pair)) and ruling.measurement.error_size
            }
        )

    @classmethod
    def stored_in(cls, reference: Trace) -> "Baseline":
        """What `tracediff archive --baseline` kept. Empty for any other trace."""
        return cls({entry.id: Noise(*entry.noise) for entry in reference if entry.noise})

    def floor(self, entry: Entry, eps: float) -> Allowance:
        """The least that a tensor must be allowed, since the reference's own code loses as much."""
        seen = term(TermName.BASELINE, self.in_eps[entry.id] * eps)
        return seen.times(TermName.BASELINE_MARGIN, tuning.BASELINE_FLOOR_GAIN)

    def typical_floor(self, entry: Entry, eps: float) -> Allowance:
        """The same with the typical row's figure for all three, as a gradient's is shaped from."""
        seen = term(TermName.BASELINE, self.in_eps[entry.id].typical * eps)
        return seen.times(TermName.BASELINE_MARGIN, tuning.BASELINE_FLOOR_GAIN.typical)

    def ceiling(self, entry: Entry, eps: float) -> Allowance:
        """The most that a tensor need be allowed."""
        rounding = least_noise(eps) * (1 if is_low(eps) else tuning.BASELINE_FLOAT32_GAIN)
        seen = term(TermName.BASELINE, self.in_eps[entry.id] * eps)
        seen = seen.at_least(term(TermName.ROUNDING, rounding))
        return seen.times(TermName.BASELINE_MARGIN, tuning.BASELINE_CEILING_GAIN)


def is_beyond_any_precision(ruling: Ruling) -> bool:
    """Whether a baseline's tensor shows a fault, which would then excuse the same in a candidate.

    A baseline may exceed the estimates by a fair amount, since that is its use.
    """
    check = ruling.checks[0]
    is_first_pass = ruling.entry.stage in COMPUTED and not ruling.entry.step
    if not (is_first_pass and ruling.status is Status.FAIL and check.quantity is Quantity.ERROR):
        return False
    coarsest = after_whole_model(BFLOAT16_EPS).limit.typical
    return check.observed > max(coarsest, tuning.MOST_BASELINE_EXCESS * check.allowed)

"""In few bits, rounding hides small faults. A replay takes the rounding away."""

from tracediff.judge.ledger import after_replay
from tracediff.judge.model import Judgement, Verdict
from tracediff.judge.noise.precision import is_low
from tracediff.report.figures.predictions import differs_in_quantization
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Trace
from tracediff.trace.stages import FORWARD


def runs_in_few_bits(trace: Trace) -> bool:
    """Whether a program ran in half precision, or with its float32 products rounded."""
    names = {entry.dtype for entry in trace if entry.call is not None and entry.stage in FORWARD}
    names |= {name for call in trace.calls.values() for name in (call.precision, call.products)}
    return any(is_low(dtype_named(name).eps) for name in names)


def needs_replay(judgement: Judgement) -> bool:
    """Whether rounding or quantisation could hide a fault from a comparison that found none."""
    traces = judgement.alignment.reference, judgement.alignment.candidate
    is_coarse = any(map(runs_in_few_bits, traces)) or differs_in_quantization(judgement)
    return is_coarse and judgement.verdict is not Verdict.FAIL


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


def settles(free: Judgement, replayed: Judgement) -> bool:
    """Whether a free run and its replay together give a PASS or a FAIL."""
    return after_replay(free, replayed).verdict is not Verdict.INCONCLUSIVE

"""The rules that need no reference: a tensor of the candidate is finite, and not all zeros."""

from collections.abc import Iterator, Sequence

from tracediff.config.settings import Config
from tracediff.config.tolerances import Tolerance, tolerance_for
from tracediff.grouping import grouped
from tracediff.judge.model import Check, Gap
from tracediff.measure.engine import measure
from tracediff.measure.view import View
from tracediff.text import listed
from tracediff.trace.model import Entry

SANITY_RULES = ("finite", "nonzero")


def broken_rule(entry: Entry, tolerance: Tolerance) -> Check | None:
    """An absent gradient is that of a frozen weight, and breaks no rule."""
    if not (tolerance.finite or tolerance.nonzero) or entry.absent or not entry.size:
        return None
    alone = measure(View(entry), View(entry))
    nans, infinities = alone.candidate_nans, alone.candidate_infinities
    if tolerance.finite and (nans or infinities):
        wording = f"not finite: {nans:,} NaN and {infinities:,} infinite"
        return Check("finite", nans + infinities, 0, wording)
    if tolerance.nonzero and not (alone.candidate_size or nans or infinities):
        return Check.failed("nonzero", "all zeros")
    return None


def sanity_gaps(
    lone: Sequence[Entry], everything: Sequence[Entry], config: Config
) -> Iterator[Gap]:
    """For the candidate's `lone` tensors, which have no partner, and for rules that met nothing."""
    checks = {entry: broken_rule(entry, tolerance_for(config.tolerances, entry)) for entry in lone}
    broken = [(entry, check) for entry, check in checks.items() if check]
    for (entry, check), *others in grouped(broken, lambda x: (x[0].stage, x[1].quantity)).values():
        more = f"; so too {listed(dict.fromkeys(e.name for e, _ in others))}" if others else ""
        problem = (
            f"the candidate's {entry.name} ({entry.stage}, step {entry.step}) is {check}{more}"
        )
        yield Gap(problem, entry=entry, kind=check.quantity)
    for rule in config.tolerances:
        asked = [name for name in SANITY_RULES if rule.values.get(name)]
        if asked and not any(rule.covers(entry) and not entry.absent for entry in everything):
            yield Gap(f"the candidate has no {rule}, which must be {' and '.join(asked)}")

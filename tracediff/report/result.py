"""The outcome of comparing a reference with one candidate or several, which every format shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tracediff.judge.model import Verdict
from tracediff.report.findings import Findings
from tracediff.trace.model import Trace

_WORST_FIRST = (Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS)


@dataclass(frozen=True, eq=False)
class Result:
    """Traces are numbered as they were given: the reference is 0."""

    comparisons: Sequence[Findings]
    """The reference against each candidate."""
    peers: Mapping[tuple[int, int], Findings] = field(default_factory=dict)
    """Each two candidates against each other."""
    focus: str | None = None
    """The name of a tensor that the reader wants to see."""

    def with_each(self, **changes: Any) -> "Result":
        """With other fields in the findings about each candidate."""
        return replace(self, comparisons=[replace(x, **changes) for x in self.comparisons])

    @cached_property
    def worst(self) -> Findings:
        """The first comparison of those with the worst verdict."""
        return min(self.comparisons, key=lambda findings: _WORST_FIRST.index(findings.verdict))

    @property
    def verdict(self) -> Verdict:
        """Candidates answer to the reference alone: two can both be near it, on opposite sides."""
        return self.worst.verdict

    @cached_property
    def traces(self) -> Sequence[Trace]:
        alignments = [findings.judgement.alignment for findings in self.comparisons]
        return [alignments[0].reference, *(each.candidate for each in alignments)]

    @cached_property
    def paths(self) -> Sequence[str]:
        return [trace.path for trace in self.traces]

    @cached_property
    def matrix(self) -> Mapping[tuple[int, int], Findings]:
        """Every pair once, with the lower number first."""
        return {(0, n): findings for n, findings in enumerate(self.comparisons, 1)} | {**self.peers}

    @cached_property
    def odd_one_out(self) -> int | None:
        """The only trace without which all the others agree."""
        if self.verdict is not Verdict.FAIL:
            return None
        disputes = [pair for pair, each in self.matrix.items() if each.verdict is not Verdict.PASS]
        suspects = set.intersection(*map(set, disputes))
        return suspects.pop() if len(suspects) == 1 else None

    @property
    def odd_path(self) -> str | None:
        return None if self.odd_one_out is None else self.paths[self.odd_one_out]

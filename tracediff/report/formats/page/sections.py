"""The page's section for each two traces, and the links that lead into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlencode

from tracediff.judge.model import Ruling
from tracediff.report.content.pieces import Cell, Summary, Topic
from tracediff.report.content.summary import summary_of
from tracediff.report.findings import Findings
from tracediff.report.formats.page.ledger import LedgerRow, ledger_of
from tracediff.report.formats.page.payload import payload_of
from tracediff.report.formats.page.pictures import Budget
from tracediff.report.result import Result
from tracediff.trace.stages import Stage

_REQUIRED_ONLY = Budget(0, 0, 0)


@dataclass(frozen=True)
class Section:
    findings: Findings
    traces: tuple[int, int]
    address: str
    """The query that chooses it. Empty for a page's only section."""
    summary: Summary
    ledger: Sequence[LedgerRow]
    payload: Sequence[str]

    def link(self, topic: Topic) -> dict[str, object]:
        """The attributes of a link."""
        if isinstance(topic, Ruling):
            return {"data-tensor": self._numbers[topic]}
        if isinstance(topic, Stage):
            return {"href": self.filtered(in_stage=topic)}
        return {"href": link_to(topic)}

    def filtered(self, **filters: str) -> str:
        """A link to the tensors of all steps that pass the filters of `assets/filters.js`."""
        return "#" + "&".join(filter(None, [self.address, urlencode({**filters, "in_step": ""})]))

    def mark(self, cell: Cell) -> str | None:
        return self.findings.stages[cell.about].mark if isinstance(cell.about, Stage) else cell.tone

    @cached_property
    def _numbers(self) -> dict[Ruling, int]:
        return {ruling: number for number, ruling in enumerate(self.findings.judgement.rulings)}


def sections_of(result: Result, budget: Budget) -> list[Section]:
    """The budget goes to the comparisons with the reference, on which the verdict rests."""
    share = budget.shared_by(len(result.comparisons))
    return [
        Section(
            findings,
            traces,
            _address(traces) if result.peers else "",
            summary_of(findings),
            ledger_of(findings.judgement),
            payload_of(findings, _REQUIRED_ONLY if traces[0] else share, result.focus),
        )
        for traces, findings in result.matrix.items()
    ]


def link_to(traces: tuple[int, int]) -> str:
    return f"#{_address(traces)}"


def _address(traces: tuple[int, int]) -> str:
    against, candidate = traces
    return urlencode({"candidate": candidate} | ({"against": against} if against else {}))

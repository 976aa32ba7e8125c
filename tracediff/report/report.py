"""The object that `tracediff.compare` returns."""

from typing import Any

from tracediff.judge.model import Judgement, Verdict
from tracediff.report import terminal
from tracediff.report.as_json import as_json
from tracediff.report.findings import Divergence, Findings


class Report:
    """The result of a comparison. `str(report)` is what the command prints."""

    def __init__(self, judgement: Judgement) -> None:
        self._findings = Findings(judgement)

    @property
    def verdict(self) -> Verdict:
        """`pass`, `fail` or `inconclusive`."""
        return self._findings.judgement.verdict

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def first_divergence(self) -> Divergence | None:
        return self._findings.first_divergence

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        return as_json(self._findings)

    def __bool__(self) -> bool:
        """So that `assert tracediff.compare(a, b)` cannot pass by mistake."""
        return self.passed

    def __str__(self) -> str:
        return "\n".join(line.plain for line in terminal.lines(self._findings))

    def __repr__(self) -> str:
        return f"<Report: {str(self).partition(chr(10))[0]}>"

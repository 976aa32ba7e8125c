"""The object that `tracediff.compare` returns."""

from typing import Any

from tracediff.judge.model import Verdict
from tracediff.report.faults import Explanation
from tracediff.report.formats import terminal
from tracediff.report.formats.as_json import as_json
from tracediff.report.result import Result


class Report:
    """The result of a comparison. `str(report)` is what the command prints."""

    def __init__(self, result: Result) -> None:
        self._result = result

    @property
    def verdict(self) -> Verdict:
        """`pass`, `fail` or `inconclusive`: the worst of the candidates'."""
        return self._result.verdict

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def first_divergence(self) -> Explanation | None:
        """That of the first candidate with the worst verdict."""
        return self._result.worst.first_divergence

    @property
    def odd_one_out(self) -> str | None:
        """The path of the only trace without which all others agree. It may be the reference."""
        return self._result.odd_path

    @property
    def comparisons(self) -> list["Report"]:
        """The reference against each candidate, in order."""
        return [Report(Result([findings])) for findings in self._result.comparisons]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` writes."""
        return as_json(self._result)

    def __bool__(self) -> bool:
        """So that `assert tracediff.compare(a, b)` cannot pass by mistake."""
        return self.passed

    def __str__(self) -> str:
        return "\n".join(line.plain for line in terminal.screenful(self._result))

    def _repr_html_(self) -> str:
        """In a notebook, the report displays as its page."""
        from tracediff.report.formats.page.document import as_frame

        return as_frame(self._result)

    def __repr__(self) -> str:
        return f"<Report: {str(self).partition(chr(10))[0]}>"

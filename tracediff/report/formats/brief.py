"""All that is needed to act on a report, as JSON under 4 kB. `summary.schema.json` describes it."""

import json
from typing import Any

from tracediff.explain.wording import check_text
from tracediff.report.content.summary import headline, lead_lines
from tracediff.report.content.wording import gap_text
from tracediff.report.faults import Explanation
from tracediff.report.findings import Findings
from tracediff.report.formats.as_json import SCHEMA, strict
from tracediff.report.result import Result
from tracediff.text import clipped

_MOST_BYTES = 4000
_ROOM = ((400, 3), (200, 3), (120, 2), (60, 1), (12, 1))
"""The longest text and the longest list, each less than the last, until it fits."""
_REMARKS = ("stopped", "between", "unsure", "reach", "versions")
_COMMANDS = ("next", "again")


def as_summary(result: Result) -> str:
    """Of the first candidate with the worst verdict."""
    whole = strict(_summary(result.worst))
    texts = (json.dumps(_cut(whole, *room), indent=1) + "\n" for room in _ROOM)
    return next(text for text in texts if len(text) < _MOST_BYTES)


def _summary(findings: Findings) -> dict[str, Any]:
    lines = list(lead_lines(findings))
    first, alignment = findings.first_divergence, findings.judgement.alignment
    return {
        "schema": SCHEMA,
        "verdict": findings.verdict,
        "headline": headline(findings),
        "reference": alignment.reference.path,
        "candidate": alignment.candidate.path,
        "first_divergence": first and _divergence(first, findings),
        "faults": len(findings.faults) + len(list(findings.gap_faults)),
        "other_faults": [
            f"{x.reference}: {x.cause or 'it differs'}" for _, x in findings.faults[1:]
        ],
        "problems": list(map(gap_text, findings.gaps)),
        "experiments": [
            f"{x.name}: {x.verdict or 'not run'}: {x.summary}" for x in findings.experiments
        ],
        "remarks": [f"{x.label}: {x.text}" for x in lines if x.label in _REMARKS],
        "next": next((x.text for x in lines if x.label == "next"), None),
        "again": findings.again,
    }


def _divergence(first: Explanation, findings: Findings) -> dict[str, Any]:
    check = findings.faults[0][0].ruling.check if findings.faults else None
    named = (
        "stage",
        "step",
        "reference",
        "candidate",
        "kind",
        "cause",
        "evidence",
        "where",
        "extent",
    )
    sides = {"reference": first.lines.reference[:1], "candidate": first.lines.candidate}
    return {key: getattr(first, key) for key in named} | {
        "differs": check and check_text(check),
        "error": check and check.observed,
        "allowed": check and check.allowed,
        "lines": {side: list(map(vars, lines)) for side, lines in sides.items()},
    }


def _cut(value: Any, length: int, items: int, key: str = "") -> Any:
    """A path or a command is of no use in part, so it is cut last."""
    if isinstance(value, dict):
        return {name: _cut(item, length, items, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_cut(item, length, items) for item in value[:items]]
    most = length * (3 if key in (*_COMMANDS, "file") else 1)
    return clipped(value, most) if isinstance(value, str) else value

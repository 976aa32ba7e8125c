"""The report as JUnit XML: a suite for each candidate, and a case for each stage and fault."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from tracediff.explain.wording import check_text
from tracediff.judge.model import Status, Verdict
from tracediff.report.content.overview import overview_of
from tracediff.report.content.pieces import Line, Lines
from tracediff.report.content.summary import fault_lines, headline, summary_of
from tracediff.report.content.wording import gap_text
from tracediff.report.findings import Findings, StageSummary
from tracediff.report.formats import terminal
from tracediff.report.result import Result
from tracediff.text import printable

_OUTCOMES = {Verdict.FAIL: "failure", Verdict.INCONCLUSIVE: "error"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_UNTIMED = "0"  # Without a time, some readers show NaN.


def as_junit(result: Result) -> str:
    root = Element("testsuites", name="tracediff")
    for findings in result.comparisons:
        name = printable(findings.judgement.alignment.candidate.path)
        suite = SubElement(root, "testsuite", name=name, time=_UNTIMED)
        for case in _cases(findings):
            case.set("classname", name)
            suite.append(case)
        summaries = [*([overview_of(result)] if result.peers else []), summary_of(findings)]
        lines = terminal.fitted(summaries)
        SubElement(suite, "system-out").text = "\n".join(line.plain for line in lines)
    for parent in (root, *root):
        parent.set("tests", str(len(parent.findall(".//testcase"))))
        for attribute, tag in _COUNTS.items():
            parent.set(attribute, str(len(parent.findall(f".//{tag}"))))
    del root.attrib["skipped"]  # The schema of Jenkins's xUnit plugin allows it only on a suite.
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _cases(findings: Findings) -> Iterator[Element]:
    if findings.unfinished:
        yield _case("as far as the port goes", findings.verdict, headline(findings))
        return
    for stage, summary in findings.stages.items():
        case = _case(f"stage {stage}", summary.verdict, _tally(summary))
        if summary.verdict is Verdict.PASS and not summary.paired:
            SubElement(case, "skipped", message="nothing in this stage was paired")
        yield case
    for divergence, explanation in findings.faults:
        yield _case(
            f"fault in {explanation.reference} ({explanation.stage}, step {explanation.step})",
            Verdict.FAIL if divergence.ruling.status is Status.FAIL else Verdict.INCONCLUSIVE,
            explanation.cause or check_text(divergence.ruling.check),
            fault_lines(divergence, explanation, findings.judgement.alignment),
        )
    for gap in findings.judgement.gaps:
        yield _case(f"coverage: {gap_text(gap)}", gap.verdict, gap_text(gap))


def _case(name: str, verdict: Verdict, message: str, lines: Iterable[Line] = ()) -> Element:
    case = Element("testcase", name=printable(name), time=_UNTIMED)
    if verdict in _OUTCOMES:
        outcome = SubElement(case, _OUTCOMES[verdict], message=printable(message))
        text = terminal.piece_lines(Lines(name, list(lines)))
        outcome.text = "\n".join(line.plain for line in text) or printable(message)
    return case


def _tally(summary: StageSummary) -> str:
    counts = [f"{summary.statuses[s]:,} {s}" for s in Status if s in summary.statuses]
    return ", ".join([*counts, f"{summary.reference_only:,} in the reference only"])

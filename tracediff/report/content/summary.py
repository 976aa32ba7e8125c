"""What a report says about one comparison. A piece added here appears in every format."""

import re
from collections.abc import Iterator

from tracediff.align.model import SIDES, Alignment
from tracediff.explain.lines import BlamedLines
from tracediff.explain.wording import check_text
from tracediff.grouping import grouped
from tracediff.judge.frontier import crashed_in
from tracediff.judge.gaps import unshown_stages
from tracediff.judge.model import Divergence, Problem, Verdict
from tracediff.report.content import dumps, tables, text_plots
from tracediff.report.content.names import known_as, place_of, short_name
from tracediff.report.content.pieces import Line, Lines, Plot, Prominence, Summary
from tracediff.report.content.progress import how_far, name_of, what_is_next
from tracediff.report.content.wording import DOUBTS, drop_text, gap_text
from tracediff.report.faults import Explanation
from tracediff.report.figures.quantization_cost import loss_to_quantization
from tracediff.report.figures.sensitivity import Sensitivity
from tracediff.report.findings import Experiment, Findings
from tracediff.text import counted, listed
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import REFUSED, Descends, Entry, Outlet, Role
from tracediff.trace.stages import Stage

_FEWEST_PLOTTED = 8
_VERSION = re.compile(r"\d+\.\d")
_TRAINING = (Stage.LOSS, Stage.GRADIENTS, Stage.OPTIMIZER, Stage.UPDATES)
_LATER = {Stage.GRADIENTS, Stage.RESULTS}


def summary_of(findings: Findings) -> Summary:
    lead = Lines("Finding", list(lead_lines(findings)), Prominence.LEAD)
    if findings.unfinished:  # The counts would show failures, where there is only nothing yet.
        return Summary(findings.verdict, headline(findings), (lead,), "")
    pieces = (
        lead,
        tables.block(findings),
        tables.failing_cases(findings),
        tables.unloaded(findings),
        Lines("Other faults", list(_other_faults(findings))),
        Plot("Error by depth", [] if findings.cases else list(_plot(findings))),
        tables.stages(findings),
        tables.drift(findings),
        Lines("Notes", [Line("note", note) for note in findings.notes]),
        tables.environments(findings),
        tables.unpaired_by_reason(findings),
    )
    subject = findings.faults[0][1].reference if findings.faults else ""
    return Summary(findings.verdict, headline(findings), pieces, subject)


def headline(findings: Findings) -> str:
    if findings.unfinished:
        return f"unfinished: {how_far(findings.unfinished)}"
    if findings.faults:
        first = findings.faults[0][1]
        place = f"{first.stage}, step {first.step}"
        if first.ranks:
            place += f", rank{'s' * (len(first.ranks) > 1)} {listed(first.ranks)}"
        return f"first divergence in {first.reference}  ({place})"
    if findings.judgement.gaps:
        return gap_text(findings.judgement.gaps[0])
    pairs = counted(findings.coverage["paired"], "pair")
    elements = counted(findings.coverage["elements"], "element")
    return f"no difference in {pairs} of tensors ({elements})"


def fault_lines(
    divergence: Divergence, explanation: Explanation, alignment: Alignment
) -> Iterator[Line]:
    if explanation.candidate != explanation.reference:
        yield Line("ported as", divergence.candidate, is_code=True)
    yield from _source_lines(explanation.lines)
    if (
        agreeing := [r for r in divergence.agreeing if r.entry.role is not Role.INPUT]
        or divergence.agreeing
    ):
        names = listed(dict.fromkeys(short_name(r, divergence, alignment) for r in agreeing[-4:]))
        error = max(ruling.measurement.typical_row for ruling in agreeing[-4:])
        yield Line(
            "agree", f"{names}: {f'error {error:.1e}' if error else 'identical'}", Verdict.PASS
        )
    name = short_name(divergence.ruling, divergence, alignment)
    differs = f"{name}: {check_text(divergence.ruling.check)}"
    yield Line("differs", differs, Verdict.FAIL, about=divergence.ruling)
    for label, text in (
        ("open", divergence.ruling.doubt and DOUBTS[divergence.ruling.doubt]),
        ("where", explanation.where),
        ("likely", explanation.cause and _with_extent(explanation.cause, explanation)),
        ("extent", None if explanation.cause else explanation.extent),
        ("and in", listed(explanation.also)),
        ("evidence", explanation.evidence),
        ("source", None if explanation.lines.candidate else explanation.source),
    ):
        if text:
            yield Line(label, text, is_code=label == "source")


def _source_lines(lines: BlamedLines) -> Iterator[Line]:
    """Each side's likeliest line, one above the other, and where else to look."""
    sides = {"reference": lines.reference[:1], "candidate": lines.candidate[:1]}
    if lines.reference[:1] == lines.candidate[:1]:
        sides = {"both": lines.candidate[:1]}
    width = max(
        (len(place_of(line)) for line in (*lines.reference[:1], *lines.candidate[:3])), default=0
    )
    for side, first in sides.items():
        for line in first:
            yield Line(side, f"{place_of(line):{width}}  {line.text}".rstrip(), is_code=True)
    for line in lines.candidate[1:3]:
        yield Line("or", f"{place_of(line):{width}}  {line.text}".rstrip(), is_code=True)


def _reach(findings: Findings) -> Iterator[Line]:
    """Flags and counts are left out, which a library makes to steer its own loops."""
    if unshown := unshown_stages(findings.judgement.alignment):
        yield Line("reach", f"judged by its outputs: the candidate lacks {listed(unshown)}")
    judgement = findings.judgement
    if judgement.alignment.is_judged_by_ends:
        yield Line("reach", "some runs do not line up, and are judged by their results alone")
    calls = judgement.alignment.candidate.calls.values()
    if refused := [call for call in calls if REFUSED in call.settings]:
        first = f"{refused[0].case_text} ({refused[0].settings[REFUSED]})"
        yield Line(
            "refused", f"the candidate raises in {counted(len(refused), 'case')}, such as {first}"
        )
    compared = {e.checksum for pair in judgement.alignment.pairs for e in pair.entries}
    lone = (
        x for x in judgement.unpaired if _is_telling(x.entry) and x.entry.checksum not in compared
    )
    for side, items in grouped(lone, lambda item: item.side).items():
        names = listed(dict.fromkeys(item.entry.name for item in items))
        yield Line("reach", f"only the {side} has {names}, so that was not compared")
    for side, trace in zip(SIDES, judgement.alignment.traces, strict=True):
        if trace.calls and not trace.operation_blocks:
            yield Line("reach", f"no result was compared, since the {side}'s trace keeps none")
            break
    if findings.unproven:
        names = listed(dict.fromkeys(entry.name for entry in findings.unproven))
        yield Line("differs", f"{names}, which may not follow from the model. `check` finds out")


def _is_telling(entry: Entry) -> bool:
    is_count = entry.size == 1 and dtype_named(entry.dtype).is_exact
    is_meant = entry.outlet is not Outlet.LOOP and entry.descends is Descends.SURELY
    return entry.role is Role.RESULT and is_meant and not is_count


def lead_lines(findings: Findings) -> Iterator[Line]:
    judgement = findings.judgement
    if findings.unfinished:
        yield Line("next", what_is_next(findings.unfinished, judgement.alignment.reference))
        yield from dumps.unmatched(judgement)
    elif findings.faults:
        yield from fault_lines(*findings.faults[0], judgement.alignment)
    elif findings.verdict is Verdict.PASS:
        yield from _margins(findings)
        yield from _reach(findings)
        yield from dumps.unmatched(judgement)
    yield from _crash(findings)
    yield from map(_experiment_line, findings.experiments)
    yield from (Line("precision", drop_text(drop)) for drop in judgement.precision_drops)
    yield from _cases(findings)
    for found in findings.predictions:
        figures = f"KL {found.kl:.2g}, top-1 {found.top1:.1%} of {counted(found.rows, 'row')}"
        yield Line("predicts", f"{found.name}: {figures}")
    if findings.verdict is Verdict.PASS and (loss := loss_to_quantization(judgement)):
        layers = listed(f"{name} ({error:.1e})" for name, error in loss.layers)
        most = f"; most is added by {layers}" * bool(loss.layers)
        yield Line("loses", f"{loss.result} is off by {loss.error:.1e}{most}")
    for side, places in findings.kernels_ran_on.items():
        yield Line("ran on", f"{' and '.join(places)} (the {side}'s kernels)")
    for gap in findings.gaps[0 if findings.faults or findings.unfinished else 1 :]:
        if gap.problem is not Problem.NO_STAGE or not dumps.is_of_a_dump(judgement):
            yield Line("also", gap_text(gap))
    yield from _versions(findings)
    if findings.faults and dumps.is_of_a_dump(judgement):
        yield from dumps.bracket(judgement)
    elif command := findings.next_command:
        yield Line("next", command, is_code=command.startswith("tracediff "))
    if findings.again and (findings.unfinished or findings.verdict is not Verdict.PASS):
        yield Line("again", findings.again, is_code=True)


def _crash(findings: Findings) -> Iterator[Line]:
    if found := crashed_in(findings.judgement):
        call, frontier = found
        if frontier.done and not findings.faults:
            yield Line("agree", f"everything through {name_of(frontier.done)}", Verdict.PASS)
        expected = what_is_next(frontier, findings.judgement.alignment.reference)
        yield Line("stopped", f"in {name_of(call)}. There the reference runs {expected}")


def _versions(findings: Findings) -> Iterator[Line]:
    """The libraries that both sides have, in other versions."""
    ref, cand = (trace.environment for trace in findings.judgement.alignment.traces)
    other = [
        f"{name} {own} and {cand[name]}"
        for name, own in ref.items()
        if name != "tracediff" and own != cand.get(name, own)
        if all(_VERSION.match(str(x)) and isinstance(x, str) for x in (own, cand[name]))
    ]
    if other and findings.verdict is not Verdict.PASS:
        yield Line("versions", f"the sides ran {', '.join(other)}")


def _experiment_line(experiment: Experiment) -> Line:
    outcome = experiment.verdict.upper() if experiment.verdict else "NOT RUN"
    return Line(experiment.name.removesuffix(" runs"), f"{outcome}: {experiment.summary}")


def _cases(findings: Findings) -> Iterator[Line]:
    total = len(findings.cases)
    if failing := sum(case.verdict is Verdict.FAIL for case in findings.cases):
        shared = (
            f", those where {findings.failing_cases_have}" if findings.failing_cases_have else ""
        )
        yield Line("cases", f"{failing:,} of {total:,} fail{shared}")
    elif total and findings.verdict is Verdict.PASS:
        yield Line("cases", f"all {total:,} pass")


def _other_faults(findings: Findings) -> Iterator[Line]:
    for divergence, other in findings.faults[1:]:
        where = f"{other.reference} ({other.stage}, step {other.step})"
        what = _with_extent(other.cause or check_text(divergence.ruling.check), other)
        yield Line("also", f"{where}: {what}", about=divergence.ruling)


def _with_extent(text: str, explanation: Explanation) -> str:
    return f"{text}, in {explanation.extent}" if explanation.extent else text


def _plot(findings: Findings) -> Iterator[str]:
    """Of the pass in which the first fault lies, or else of the longest."""
    first = next((divergence.ruling for divergence in findings.judgement.divergences), None)
    courses = [c for c in findings.courses if first is None or c.place_of(first) is not None]
    course = max(courses, key=lambda course: len(course.points), default=None)
    if course and len(course.points) >= _FEWEST_PLOTTED and any(p.error for p in course.points):
        yield from text_plots.course_plot(course, first)


def _margins(findings: Findings) -> Iterator[Line]:
    if closest := findings.closest_call:
        name = known_as(closest, findings.judgement.alignment).label
        yield Line("closest", f"{name}: {check_text(closest.check)}", about=closest)
    if sensitivity := findings.sensitivity:
        usual, largest = f"{sensitivity.usual:.1e}", f"{sensitivity.largest:.1e}"
        where = " of the forward pass" if sensitivity.stages.keys() & _LATER else ""
        everywhere = "" if usual == largest else f", and of {largest} in any{where}"
        yield Line("catches", f"a relative error of {usual} in most tensors{everywhere}")
        yield from _beyond_the_forward_pass(sensitivity)
    elif any(ruling.tolerance.is_explicit for ruling in findings.judgement.rulings):
        yield Line("catches", "any error beyond the given tolerances")


def _beyond_the_forward_pass(sensitivity: Sensitivity) -> Iterator[Line]:
    backward = {s: x for s, x in sensitivity.stages.items() if s in _TRAINING}
    for label, figures in (("training", backward), ("later on", sensitivity.brief_steps)):
        if caught := [f"{x:.1e} in {stage}" for stage, x in figures.items() if x < 1]:
            yield Line(label, f"catches {', '.join(caught)}")
    if (in_results := sensitivity.stages.get(Stage.RESULTS)) is not None:
        yield Line("results", f"catches {in_results:.1e}" if in_results < 1 else "catches little")

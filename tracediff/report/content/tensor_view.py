"""What `--tensor` prints: the chosen pairs in full."""

from collections.abc import Iterator

from tracediff.align.model import Alignment, Unpaired
from tracediff.judge.model import Ruling, Status, Verdict
from tracediff.report.content import one_tensor, tables, text_plots
from tracediff.report.content.pieces import Line, Lines, Listing, Piece, Summary
from tracediff.report.content.summary import headline
from tracediff.report.figures.inspection import inspect
from tracediff.report.result import Result

_MOST_IN_FULL = 4


def tensor_summaries(result: Result, name: str) -> list[Summary]:
    """Each begins with the verdict on the whole comparison, which the exit status follows."""
    summaries, is_found = [], False
    for findings in result.comparisons:
        alignment, found = findings.judgement.alignment, one_tensor.named(findings.judgement, name)
        is_found |= bool(found)
        found.sort(key=_urgency)
        pieces = [piece for item in found[:_MOST_IN_FULL] for piece in _in_full(item, alignment)]
        rest = found[_MOST_IN_FULL:]
        pieces.append(tables.pairs("Other pairs", (x for x in rest if isinstance(x, Ruling))))
        pieces.append(tables.unpaired(x for x in rest if isinstance(x, Unpaired)))
        prefix = f"{alignment.candidate.path}: " if result.peers else ""
        summaries.append(Summary(findings.verdict, prefix + headline(findings), pieces))
    if not is_found:
        raise one_tensor.no_such_tensor(result.worst.judgement, name)
    return summaries


def _urgency(item: Ruling | Unpaired) -> int:
    if isinstance(item, Unpaired):
        return 3
    return 0 if item.status is Status.FAIL else 2 if item.status.agrees else 1


def _in_full(item: Ruling | Unpaired, alignment: Alignment) -> Iterator[Piece]:
    entry = item.entry
    title = f"{entry.label}  ({entry.stage}, step {entry.step})"
    if isinstance(item, Unpaired):
        yield Lines(title, [Line("unpaired", title), *one_tensor.unpaired_lines(item, alignment)])
        return
    status = Line("tensor", f"{title}: {item.status}", None if item.status.agrees else Verdict.FAIL)
    yield Lines(title, [status, *one_tensor.pair_lines(item, alignment)])
    if inspection := inspect(item, alignment.reference, text_plots.RESOLUTION):
        if inspection.worst:
            yield Listing("Error", list(text_plots.heat_plot(inspection.heat)))
        if inspection.distributions:
            yield Listing("Values", list(text_plots.histogram_plot(inspection.distributions)))
        yield one_tensor.worst_elements(inspection)

"""What `tracediff show` prints: a folder of traces, one trace, or one tensor."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
from rich.text import Text

from tracediff.config.tolerances import name_matches
from tracediff.errors import TracediffError
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.report.figures.statistics import statistics
from tracediff.report.formats.console import INDENT, labelled, plain, table
from tracediff.text import counted
from tracediff.trace.model import Entry, Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.placement import describe
from tracediff.trace.sketch import sketch_of
from tracediff.trace.stages import Stage

_LISTED_AT_ONCE = 40
_SHOWN_IN_FULL = 3
_UNSHOWN_FACTS = ("program", "variables")


def folder_lines(traces: Sequence[Path]) -> Iterator[Text]:
    return table(
        ["trace", "state", "recorded", "steps", "tensors"], map(_folder_row, traces), left=3
    )


def trace_lines(trace: Trace, *, verbose: bool) -> Iterator[Text]:
    state = "complete" if trace.complete else f"incomplete: {trace.ending}"
    sizes = f"{counted(len(trace), 'tensor')}, {counted(_steps(trace), 'step')}"
    sizes += f", {trace.ranks} ranks" if trace.ranks > 1 else ""
    if sketched := sum(1 for entry in trace if sketch_of(entry)):
        state += f", {sketched:,} of the tensors sketched"
    yield Text.assemble(plain(trace.path, "bold"), plain(f"  {sizes}, {state}"))
    facts = {
        k: v for k, v in trace.environment.items() if v and (verbose or k not in _UNSHOWN_FACTS)
    }
    if facts:
        yield Text()
        yield from table(["recorded with", ""], facts.items(), left=2)
    yield Text()
    stages = grouped(trace, lambda entry: entry.stage)
    rows = [
        [stage, ", ".join(sorted({e.dtype for e in entries} - {""})), f"{len(entries):,}"]
        for stage in Stage
        if (entries := stages.get(stage))
    ]
    yield from table(["stage", "types", "tensors"], rows, left=2)
    yield Text()
    yield from _listing(trace, trace.entries if verbose else trace.entries[:_LISTED_AT_ONCE])
    if len(trace) > _LISTED_AT_ONCE and not verbose:
        yield plain(f"{INDENT}and {len(trace) - _LISTED_AT_ONCE:,} more: add -v, or a name or glob")
    yield from (labelled("ran on", place) for place in trace.kernels_ran_on)
    yield from (labelled("not read", file.reason) for file in trace.unread)
    yield from (labelled("note", note) for note in trace.notes)


def tensor_lines(trace: Trace, name: str) -> Iterator[Text]:
    entries = [entry for entry in trace if name in (entry.name, entry.label)]
    entries = entries or [entry for entry in trace if name_matches(entry, name)]
    if not entries:
        nearest = get_close_matches(name, {entry.name for entry in trace}, n=1)
        way_out = f"Did you mean {nearest[0]!r}?" if nearest else "Leave out the name to list them."
        raise TracediffError(f"{trace.path} has no tensor or module {name!r}. {way_out}")
    is_one_name = len({entry.name for entry in entries}) == 1
    if len(entries) > _SHOWN_IN_FULL and not is_one_name:
        yield from _listing(trace, entries)
        return
    for entry in entries:
        yield from _tensor(trace, entry)


def _tensor(trace: Trace, entry: Entry) -> Iterator[Text]:
    rank = f", rank {entry.rank}" if trace.ranks > 1 else ""
    yield Text.assemble(plain(entry.label, "bold"), f"  ({entry.stage}, step {entry.step}{rank})")
    if entry.data is None:
        yield labelled("absent", "the framework had no value here")
        return
    entry.data.verify()
    yield labelled("type", f"{entry.dtype} {list(entry.shape)}")
    if entry.placement is not None:
        yield labelled("placement", describe(entry.placement, entry.shape))
    if entry.call is not None:
        call = trace.calls[entry.call]
        settings = ", ".join(f"{key}={value}" for key, value in call.settings.items())
        yield labelled("module", f"{call.type}({settings})")
        yield labelled("source", call.source)
    yield labelled("values", statistics(View(entry)))
    if sketch_of(entry):
        yield labelled("sketch", "its elements are not kept")
        return
    printed = np.array2string(View(entry).read(), precision=5, threshold=48, max_line_width=96)
    yield from (plain(INDENT + line) for line in printed.splitlines())


def _listing(trace: Trace, entries: Sequence[Entry]) -> Iterator[Text]:
    first = 0 if trace.ranks > 1 else 1
    header = ["rank", "step", "stage", "tensor", "type", "shape"][first:]
    rows = ([e.rank, e.step, e.stage, e.label, e.dtype or "absent", list(e.shape)] for e in entries)
    return table(header, (row[first:] for row in rows), left=len(header))


def _folder_row(path: Path) -> list[object]:
    try:
        trace = open_trace(path)
    except TracediffError:
        return [path.name, "cannot be opened", "", "", ""]
    state = "complete" if trace.complete else "incomplete"
    return [
        path.name,
        state,
        trace.environment.get("recorded", ""),
        _steps(trace),
        f"{len(trace):,}",
    ]


def _steps(trace: Trace) -> int:
    return len({entry.step for entry in trace})

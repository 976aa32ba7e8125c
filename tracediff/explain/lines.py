"""The lines to blame for a fault, the most likely first."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from tracediff.align.padding import is_mask
from tracediff.align.side import belongs_to_weight
from tracediff.explain.context import Cause
from tracediff.explain.regions import RegionSide
from tracediff.judge.model import Judgement, Ruling
from tracediff.trace.model import Entry, Role, SourceLine, Trace
from tracediff.trace.operation_names import COPIES, MOVES, UPDATE
from tracediff.trace.operations import Graph, Operation
from tracediff.trace.stages import Stage

_MOST_LINES = 5


@dataclass(frozen=True)
class BlamedLine:
    file: str
    line: int
    text: str


@dataclass(frozen=True)
class BlamedLines:
    reference: Sequence[BlamedLine] = ()
    candidate: Sequence[BlamedLine] = ()


def blamed_lines(
    ruling: Ruling,
    judgement: Judgement,
    graphs: Sequence[Graph],
    region: Sequence[RegionSide | None],
    cause: Cause | None,
) -> BlamedLines:
    traces = judgement.alignment.reference, judgement.alignment.candidate
    found = []
    for side, (trace, entry) in enumerate(zip(traces, ruling.pair.entries, strict=True)):
        graph, region_side = graphs[side], region[side]
        if entry.role is Role.INPUT_GRADIENT:
            lines = []  # Those of a backward pass are not recorded.
        elif entry.stage is Stage.GRADIENTS and entry.role is not Role.NAMED:
            lines = _own_lines(_behind_gradient(ruling, judgement, graphs, side))
        elif region_side and [operation.name for operation in region_side.operations] == [UPDATE]:
            lines = _own_lines(region_side.operations)
        else:
            lines = list(_in_stretch(region_side, trace, entry)) if region_side else []
        if cause and cause.kind == "mask":
            lines[1:1] = _own_lines(_lone_masks(judgement, graph, side))[:1]
        if belongs_to_weight(entry) and entry.stage is Stage.PARAMETERS:
            lines += _own_lines(_users(graph, trace, entry))
        first = islice(dict.fromkeys([*lines, *_handing_over(trace, entry)]), _MOST_LINES)
        found.append([BlamedLine(line.file, line.line, line.text) for line in first])
    return BlamedLines(*found)


def _in_stretch(region_side: RegionSide, trace: Trace, entry: Entry) -> Iterator[SourceLine]:
    """The suspects' lines, then what they were handed, then the rest of the way.

    A line in a library's helper stands for the line that calls it from the blamed code's own file.
    """
    handing_over = _handing_over(trace, entry)
    if region_side.is_omission:
        yield from handing_over[:1]
    home = {line.file for line in handing_over}
    led = {operation for operations in region_side.fronts.values() for operation in operations}
    ranked = _ranked(region_side, home)
    suspects = [operation for operation in ranked if operation in led]
    calling = (trace.lines.get(id) for call in trace.calls.values() for id in call.lines[:1] if id)
    computing = {*_own_lines(region_side.graph), *filter(None, calling)}
    for operation in suspects:
        lines = [line for line in operation.lines if line.file in home][:1] or operation.lines[:1]
        yield from lines
        if operation in region_side.lone_numbers:
            yield from _settings(lines, trace, computing)[:1]
    yield from (line for first in suspects[:1] for line in first.lines[:2] if line.file in home)
    given = (x for operation in suspects for x in region_side.graph.operands(operation))
    yield from _own_lines(x for first in given for x in _rearranged(first, region_side.graph))[:1]
    for operation in suspects:
        yield from _settings(operation.lines, trace, computing)[:1]
        yield from operation.lines
    yield from _own_lines(ranked)


def _ranked(region_side: RegionSide, home: Collection[str]) -> list[Operation]:
    """One fault must account for every wrong value, and can have spoiled no right one."""
    covers = Counter(line for led in region_side.fronts.values() for line in set(_own_lines(led)))
    innocent = {(x.lines[0], x.name) for x in region_side.verified if x.lines}

    def rank(operation: Operation) -> tuple[object, ...]:
        is_front = operation in region_side.fronts
        return (
            (operation.lines[0], operation.name) in innocent and not is_front,
            -covers[operation.lines[0]],
            not (is_front or not home or operation.lines[0].file in home),
            operation not in region_side.lone_numbers,
            not is_front and (operation.name in MOVES or not operation.is_float),
            operation.id,
        )

    return sorted(region_side.operations, key=rank)


def _rearranged(operation: Operation, graph: Graph) -> Iterator[Operation]:
    """A value agrees in any order of its axes, so the move that gave it this one may be wrong."""
    if operation.name in COPIES:
        yield from (x for given in graph.operands(operation) for x in _rearranged(given, graph))
    elif operation.name in MOVES:
        yield operation


def _lone_masks(judgement: Judgement, graph: Graph, side: int) -> Iterator[Operation]:
    """A mask that only one side is given may leave no trace in its operations, yet steer them."""
    lone = (item.entry for item in judgement.unpaired if (item.side == "candidate") == side)
    masks = (entry for entry in lone if entry.stage is Stage.INPUTS and is_mask(entry))
    return filter(None, map(graph.maker, masks))


def _own_lines(operations: Iterable[Operation]) -> list[SourceLine]:
    return [operation.lines[0] for operation in operations if operation.lines]


def _settings(
    lines: Iterable[SourceLine], trace: Trace, computing: Collection[SourceLine]
) -> list[SourceLine]:
    """Where the numbers and layers that some lines read were set."""
    read = (trace.lines[id] for line in lines for id in line.reads)
    return [line for line in read if line not in computing]


def _handing_over(trace: Trace, entry: Entry) -> list[SourceLine]:
    """The line that returns an output, and the one that makes its call."""
    ids = next((call.lines for call in trace.lineage(entry.call)), ())
    wanted = ids[::-1] if entry.role is Role.OUTPUT else ids[:1]
    return [trace.lines[id] for id in wanted if id is not None and id in trace.lines]


def _behind_gradient(
    ruling: Ruling, judgement: Judgement, graphs: Sequence[Graph], side: int
) -> list[Operation]:
    """The backward pass has no lines, so these are of the forward code that it differentiates."""
    entry, graph = ruling.pair.entries[side], graphs[side]
    passes = list(map(Graph.maker, graphs, ruling.pair.entries))
    forward = [
        g.behind(start, ()) if start else [] for g, start in zip(graphs, passes, strict=True)
    ]
    stops = [[x for x in operations if x.name == "detach"] for operations in forward]
    cut = stops[side] if len(stops[side]) > len(stops[1 - side]) else []
    trace = (judgement.alignment.reference, judgement.alignment.candidate)[side]
    near = _users(graph, trace, entry)
    near = list(_and_after(near, forward[side], graph))
    others = (r for r in judgement.rulings if r.entry.stage is Stage.GRADIENTS)
    is_everywhere = not any(r.status.agrees for r in others if r.entry.step == ruling.entry.step)
    loss = forward[side][::-1][:3]
    cut.sort(key=lambda operation: operation not in near)
    return [*cut, *loss, *near] if is_everywhere else [*cut, *near, *loss]


def _users(graph: Graph, trace: Trace, entry: Entry) -> list[Operation]:
    """The operations that take a weight, or the output that a gradient is of."""
    origin = trace.by_id.get(entry.origin) if entry.origin is not None else None
    weights = (e for e in trace if e.stage is Stage.PARAMETERS and e.step == entry.step)
    own = (
        [origin] if origin else [e for e in weights if (e.root, e.path) == (entry.root, entry.path)]
    )
    makers = {value.made_by for value in own} - {None}
    return [operation for operation in graph if makers.intersection(operation.operands)]


def _and_after(
    operations: Iterable[Operation], later: Iterable[Operation], graph: Graph
) -> Iterator[Operation]:
    reached = set(operations)
    for operation in later:
        if operation in reached or reached.intersection(graph.operands(operation)):
            reached.add(operation)
            yield operation

"""Reads from a program's source which of its variables descend from a model.

NumPy, plain Python and compiled code hide their operations, so only the source shows the way from
a model's call to a value. A function is known by the module that it is imported from, and a
variable never by its name.
"""

import ast
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from tracediff.capture.operations.source_text import parsed
from tracediff.capture.results.flows import Flow, Flows, Variable

_METERS = {"time", "timeit", "datetime", "resource", "psutil", "tracemalloc"}
_SEEDS = {"seed", "key", "PRNGKey", "split", "fold_in"}


@dataclass(frozen=True)
class Descent:
    """The way from a model to a value."""

    lines: Sequence[int]
    """The statements on it, the last first."""
    variables: Sequence[str]
    """The variables on it."""
    code: int
    """A digest of the statements that make the value itself."""
    is_metered: bool
    """Whether a clock, or a gauge of memory, has gone into it too."""
    draws: str
    """What tells apart the random numbers that were drawn on the way. Empty if none were."""
    may_count: bool
    """Whether choices were made on the way, as for an accuracy."""
    is_leftover: bool = False
    """Whether it is only what the last turn of a loop left in a variable."""


class FileFlows:
    """The flows of values in one file."""

    def __init__(self, path: str, first_line: int) -> None:
        """If recording began at the `with` block on `first_line`, its function is that block."""
        self.runs: set[int] = set()
        """The lines that ran a model."""
        self.models: set[Variable] = set()
        """The variables that were seen to hold one."""
        self.draws: dict[int, str] = {}
        """The lines at which a framework drew random numbers, with what tells those apart."""
        self._path, self._first_line = path, first_line
        self._called_at = cache(lambda line: set(self._flows.called_at(line)))

    def of_variable(self, function: int, name: str) -> Descent | None:
        """None if it does not descend from a model."""
        flows = [x for x in self._flows.into.get((function, name), ()) if not x.is_argument]
        if (found := self._descent(flows, is_model=(function, name) in self.models)) is None:
            return None
        last = next((x for x in reversed(flows) if x.replaces), None)
        is_renewed = last and last.in_loop and (function, name) not in self._flows.reads(last)
        return replace(found, is_leftover=bool(is_renewed) or all(x.in_loop for x in flows))

    def of_statement(self, line: int, *, only_arguments: bool) -> Descent | None:
        """Of all that a statement reads. A loop's leftover, read after the loop, makes it one."""
        flows = self._flows.statements_at(line)
        if only_arguments:
            flows = [flow.only_arguments() for flow in flows]
        if (found := self._descent(flows)) is None:
            return None
        read = (v for flow in flows if not flow.in_loop for v in self._flows.reads(flow))
        origins = filter(None, (self.of_variable(*variable) for variable in read))
        return replace(found, is_leftover=any(origin.is_leftover for origin in origins))

    @cached_property
    def _flows(self) -> Flows:
        return Flows(parsed(self._path), self._first_line)

    def _descent(self, flows: Sequence[Flow], *, is_model: bool = False) -> Descent | None:
        behind = self._behind(flows)
        models = self.models.union(*map(self._called_at, self.runs))
        runs = [flow for flow in behind if self._runs_model(flow)]
        weighed = [flow for flow in behind if not models.isdisjoint(self._flows.reads(flow))]
        way = self._reached([*runs, *weighed], behind)
        if not (flows and (way or is_model)):
            return None
        calls = {flow: self._flows.calls(flow) for flow in behind}
        read = (name for flow in way for _, name in self._flows.reads(flow))
        # What a statement draws as it runs the model is most often the model's input.
        after = self._reached(runs, behind)
        drawn = [x for flow in after if flow not in runs for x in calls[flow] if _is_draw(x)]
        drawn += [self.draws[n] for flow in after for n in flow.calling_lines if n in self.draws]
        drawn += [x for flow in runs for x in calls[flow][:1] if _is_draw(x)]
        return Descent(
            lines=list(dict.fromkeys(flow.statement.lineno for flow in way or flows)),
            variables=sorted(set(read)),
            code=zlib.crc32("".join(ast.dump(flow.value) for flow in flows).encode()),
            is_metered=any(_is_meter(path) for paths in calls.values() for path in paths),
            draws=" ".join(sorted(set(drawn))),
            may_count=any(flow.chooses for flow in way),
        )

    def _behind(self, flows: Sequence[Flow]) -> list[Flow]:
        """These and all that may have gone into them, nearest first.

        A call reads its own arguments, so the way through a function never leaves by another call.
        """
        pending, seen = [(flow, True) for flow in flows], dict.fromkeys(flows)
        for flow, may_leave in pending:
            for earlier in self._before(flow):
                if earlier not in seen and (may_leave or not earlier.is_argument):
                    seen[earlier] = None
                    pending.append((earlier, may_leave and not earlier.is_returned))
        return list(seen)

    def _before(self, flow: Flow) -> Iterator[Flow]:
        return (x for read in self._flows.reads(flow) for x in self._flows.into.get(read, ()))

    def _reached(self, starts: Sequence[Flow], flows: Sequence[Flow]) -> list[Flow]:
        """Those of `flows` that a value can get to from `starts`."""
        readers = defaultdict(list)
        for flow in flows:
            for earlier in self._before(flow):
                readers[earlier].append(flow)
        pending, found = list(starts), set(starts)
        for flow in pending:
            pending += (fresh := [x for x in readers[flow] if x not in found])
            found.update(fresh)
        return [flow for flow in flows if flow in found]

    def _runs_model(self, flow: Flow) -> bool:
        return flow.reads_gradient or not self.runs.isdisjoint(flow.calling_lines)


def _is_meter(path: str) -> bool:
    return path.partition(".")[0] in _METERS or "memory" in path or path.endswith("cuda.Event")


def _is_draw(path: str) -> bool:
    *modules, function = path.split(".")
    return "random" in modules and function not in _SEEDS

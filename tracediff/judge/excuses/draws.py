"""Two frameworks never draw the same random numbers, so a difference at a draw proves nothing."""

from tracediff.align.model import Pair
from tracediff.grouping import grouped
from tracediff.judge.propagation import Scope
from tracediff.judge.ruling_index import RulingIndex
from tracediff.trace.model import Entry, Trace

ONE_SIDED = "was it left in training mode?"


class Draws:
    def __init__(self, index: RulingIndex) -> None:
        self._traces = index.alignment.reference, index.alignment.candidate
        compared = {entry for pair in index.measured for entry in pair.entries}
        self._unseen = [
            grouped((e for e in trace if e.after_draw and e not in compared), lambda e: e.step)
            for trace in self._traces
        ]

    def doubt(self, pair: Pair, scope: Scope) -> str:
        """Names the draw that was made on the way to this pair, if there is one."""
        for side, (trace, entry) in enumerate(zip(self._traces, pair.entries, strict=True)):
            if entry.after_draw:
                return self._describe(trace, entry)
            if unseen := self._unseen[side].get(entry.step):
                since = scope.rulings[0].pair.entries[side].id if scope.rulings else -1
                if draw := next((e for e in reversed(unseen) if since < e.id < entry.id), None):
                    return self._describe(trace, draw)
        return ""

    def _describe(self, trace: Trace, entry: Entry) -> str:
        calls = list(trace.lineage(entry.call))[:2]
        is_dropout = any("drop" in f"{call.type} {list(call.settings)}".lower() for call in calls)
        what = "dropout is active" if is_dropout else "a random draw, such as dropout, was made"
        why = "the two sides draw different numbers"
        if not all(any(e.after_draw for e in side) for side in self._traces):
            if (
                calls
                and calls[0].settings.get("training") is False
                and all(map(_is_in_eval, self._traces))
            ):
                return ""  # Dropout that draws in eval mode is a fault like any other.
            side = "reference" if trace is self._traces[0] else "candidate"
            why = f"only the {side} draws: {ONE_SIDED}"
        return f"{what} just before {entry.name}, and {why}"


def _is_in_eval(trace: Trace) -> bool:
    return not any(call.settings.get("training") for call in trace.calls.values())

"""Finds the random draw before a tensor. A difference there proves nothing, either way."""

import re
from itertools import islice

from tracediff.align.model import SIDES
from tracediff.grouping import grouped
from tracediff.judge.context import PairContext
from tracediff.judge.history import History, remembered
from tracediff.judge.model import Draw
from tracediff.trace.model import Entry, Trace

_DROPPING = re.compile("dropout|dot_product_attention")


def draw_before(context: PairContext) -> Draw | None:
    """The last draw that the code behind a pair made, on either side."""
    first = next(iter(context.upstream.frame.rulings), None)
    for side, entry in enumerate(context.pair.entries):
        since = first.pair.entries[side].id if first else -1
        unseen = reversed(_uncompared_draws(context.history, side).get(entry.step, ()))
        drawn = (
            entry
            if entry.after_draw
            else next((e for e in unseen if since < e.id < entry.id), None)
        )
        if drawn:
            return _draw(context, side, drawn)
    return None


@remembered
def _uncompared_draws(history: History, side: int) -> dict[int, list[Entry]]:
    """By step, a side's tensors that came after a draw and have no partner."""
    trace = history.alignment.traces[side]
    return grouped(
        (e for e in trace if e.after_draw and e not in history.compared), lambda e: e.step
    )


def _draw(context: PairContext, side: int, entry: Entry) -> Draw | None:
    traces = context.history.alignment.traces
    calls = list(islice(traces[side].lineage(entry.call), 2))
    is_dropout = any("drop" in f"{call.type} {list(call.settings)}".lower() for call in calls)
    if all(any(e.after_draw for e in trace) for trace in traces):
        return Draw(entry, is_dropout, None)
    is_in_eval = calls and calls[0].settings.get("training") is False
    drops = is_dropout or any(_DROPPING.search(x.name) for x in context.own_code(side))
    if drops and is_in_eval and all(map(_is_in_eval, traces)):
        return None  # Dropout in eval mode is a fault. Any other draw may be meant, as a VAE's is.
    return Draw(entry, is_dropout, SIDES[side])


def _is_in_eval(trace: Trace) -> bool:
    return not any(call.settings.get("training") for call in trace.calls.values())

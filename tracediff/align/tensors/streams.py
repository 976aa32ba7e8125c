"""Keeps a padding mask away from a model's second sequence, such as a decoder's."""

import re

from tracediff.align.tensors.masks import is_mask
from tracediff.trace.model import Entry, Role, Trace

_ABOUT_THE_SAME_TOKENS = re.compile("pos|type|segment|label|cos|sin", re.IGNORECASE)


def second_stream(trace: Trace) -> set[Entry]:
    """The tensors that continue an input other than their root's first."""
    found: set[Entry] = set()
    is_second: dict[str | None, bool] = {}
    latest = False
    for entry in trace:
        if entry.call is None or entry.role not in (Role.INPUT, Role.OUTPUT):
            continue
        call = trace.calls[entry.call]
        if call.parent is None and entry.role is Role.INPUT:
            main = trace.tensors_of(call, Role.INPUT)[0]
            if entry is main:
                is_second, latest = {}, False
            is_second.setdefault(entry.checksum, entry is not main and _is_sequence(entry, main))
        elif entry.checksum not in is_second:
            maker = call if entry.role is Role.OUTPUT else trace.calls[call.parent or 0]
            given = [is_second.get(e.checksum) for e in trace.tensors_of(maker, Role.INPUT)]
            # Code that is given both, the first first, runs the encoder and then the decoder.
            has_both = maker.parent is None or (any(given) and not given[0])
            is_second[entry.checksum] = latest if has_both or not given else bool(given[0])
        if is_second[entry.checksum]:
            found.add(entry)
        if not is_mask(entry) and (entry.role is Role.OUTPUT or call.parent is not None):
            latest = is_second[entry.checksum]
    return found


def _is_sequence(entry: Entry, main: Entry) -> bool:
    is_side_input = is_mask(entry) or entry.cached or _ABOUT_THE_SAME_TOKENS.search(entry.slot)
    return not is_side_input and len(entry.shape) > 1 and entry.shape[:1] == main.shape[:1]

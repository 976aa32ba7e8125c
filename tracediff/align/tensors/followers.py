"""Tensors that pair as another does: its gradient, its results under stress, and copies."""

from collections.abc import Iterator, Sequence
from typing import Any

from tracediff.align.model import Pair
from tracediff.align.side import Side
from tracediff.measure.view import View
from tracediff.trace.model import CALL_GRADIENTS, Entry, Role, Trace


def call_gradients(ref: Trace, cand: Trace, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """The gradient of a call's tensor pairs as that does, unless a sweep found it not finite."""
    a, b = ({e.origin: e for e in t if e.role in CALL_GRADIENTS} for t in (ref, cand))
    for pair in pairs:
        reference, candidate = a.get(pair.reference.entry.id), b.get(pair.candidate.entry.id)
        if reference and candidate and pair.is_measurable and not reference.optional:
            views = View(reference, pair.reference.layout), View(candidate, pair.candidate.layout)
            yield Pair(*views, pair.evidence, pair.keep, basis=(pair,))


def stress_results(ref: Side, cand: Side, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """Pairs the outputs that two paired calls gave on stress inputs.

    Both calls must have varied the same input, and that input must be paired in full.
    """
    whole = {pair.entries: pair for pair in pairs if _is_whole(pair)}
    for pair in pairs:
        a, b = _under_stress(ref, pair.reference), _under_stress(cand, pair.candidate)
        if a and b and (varied := whole.get((a[0], b[0]))) and pair.is_measurable:
            for reference, candidate in zip(a[1], b[1], strict=False):
                yield Pair(reference, candidate, pair.evidence, pair.keep, basis=(pair, varied))


def _under_stress(side: Side, output: View) -> tuple[Entry, list[View]] | None:
    """If this is a stressed call's main output: the input that was varied, and the results."""
    call = next(side.trace.lineage(output.entry.call), None)
    if call is None or side.main_tensor(call, Role.OUTPUT) is not output.entry:
        return None
    results, varied = side.tensors(call, Role.STRESS), side.main_tensor(call, Role.INPUT)
    if not (results and varied) or any(result.shape != output.entry.shape for result in results):
        return None
    return varied, [View(result, output.layout) for result in results]


def _is_whole(pair: Pair) -> bool:
    return all(entry.size == pair.reference.size for entry in pair.entries)


def copies(reference: Trace, candidate: Trace, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """What one dump holds twice, tied or in a second format, answers to the same partner."""
    paired = {entry for pair in pairs for entry in pair.entries}
    for side, trace in (("reference", reference), ("candidate", candidate)):
        lone = [e for e in trace if e.role is Role.NAMED and e not in paired]
        views = ((getattr(pair, side), pair) for pair in (pairs if lone else ()))
        partnered = {_original(trace, view.entry): (view, pair) for view, pair in views}
        for entry in lone:
            view, pair = partnered.get(_original(trace, entry), (None, None))
            if view and pair and view.entry.shape == entry.shape:
                own: dict[str, Any] = {side: View(entry, view.layout)}
                yield pair.replace(evidence=f"a copy of {view.entry.name}", **own)


def _original(trace: Trace, entry: Entry) -> int:
    while entry.role is Role.NAMED and entry.origin is not None and entry.origin < entry.id:
        if entry.origin not in trace.by_id:
            break
        entry = trace.by_id[entry.origin]
    return entry.id

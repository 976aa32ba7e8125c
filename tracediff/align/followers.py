"""Tensors that pair as a call's output does: its gradient, and its results under stress."""

from collections.abc import Iterator, Sequence

from tracediff.align.model import Pair
from tracediff.align.side import Side
from tracediff.measure.view import View
from tracediff.trace.model import Role, Trace


def output_gradients(ours: Trace, theirs: Trace, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """The gradient of an output pairs as the output does."""
    a, b = ({e.origin: e for e in t if e.role is Role.OUTPUT_GRADIENT} for t in (ours, theirs))
    for pair in pairs:
        reference, candidate = a.get(pair.reference.entry.id), b.get(pair.candidate.entry.id)
        if reference and candidate and pair.is_measurable:
            views = View(reference, pair.reference.layout), View(candidate, pair.candidate.layout)
            yield Pair(*views, pair.evidence, pair.keep)


def stress_results(ours: Side, theirs: Side, pairs: Sequence[Pair]) -> Iterator[Pair]:
    """Only where both calls varied the same input, all of it."""
    sides = ours, theirs
    whole = {
        p.entries
        for p in pairs
        if p.reference.size == p.reference.entry.size == p.candidate.entry.size
    }
    for pair in pairs:
        if pair.reference.entry.role is not Role.OUTPUT or not pair.is_measurable:
            continue
        calls = [
            next(side.trace.lineage(e.call)) for side, e in zip(sides, pair.entries, strict=True)
        ]
        inputs, outputs = (
            tuple(map(Side.main_tensor, sides, calls, [role] * 2))
            for role in (Role.INPUT, Role.OUTPUT)
        )
        a, b = map(Side.tensors, sides, calls, [Role.STRESS] * 2)
        if outputs == pair.entries and inputs in whole:
            for reference, candidate in zip(a, b, strict=False):
                views = (
                    View(reference, pair.reference.layout),
                    View(candidate, pair.candidate.layout),
                )
                if (reference.shape, candidate.shape) == tuple(e.shape for e in pair.entries):
                    yield Pair(*views, pair.evidence, pair.keep)

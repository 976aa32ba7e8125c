"""The reference's inputs, as each of the candidate's calls of the model should get them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracediff.align.model import Alignment
from tracediff.align.runs.histories import Histories
from tracediff.align.runs.model import ModelRun
from tracediff.align.side import Side, module_key
from tracediff.grouping import grouped
from tracediff.replay.feeds import Feed, can_be_fed, plain_values
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Call, Entry, Role
from tracediff.trace.stages import Stage


class Key(NamedTuple):
    """What finds a tensor again in another run of the same program."""

    step: int
    stage: Stage
    role: Role
    root: str
    path: str
    slot: str = ""
    occurrence: int = 0


def key_of(entry: Entry) -> Key:
    return Key(*(getattr(entry, field) for field in Key._fields))


def model_inputs(alignment: Alignment) -> dict[Key, Feed]:
    # Later steps run compiled, and would keep the first input that they were given.
    steps = {call.step for call in alignment.reference.calls.values() if not call.brief}
    given = (pair for pair in alignment.pairs if pair.candidate.entry.stage is Stage.INPUTS)
    pairs = [pair for pair in given if pair.candidate.entry.step in steps]
    fitting = grouped(filter(can_be_fed, pairs), lambda p: key_of(p.candidate.entry))
    feeds = {key: Feed.of(parts) for key, parts in fitting.items()}
    for pair in pairs:
        if not pair.is_measurable:
            feeds |= _resized(alignment, *pair.entries)
    return feeds | dict(_tokens(alignment))


def _resized(alignment: Alignment, ref: Entry, cand: Entry) -> Iterator[tuple[Key, Feed]]:
    """An input of another size is replaced whole, and so are its masks and the like."""
    traces = alignment.reference, alignment.candidate
    calls = (next(t.lineage(e.call)) for t, e in zip(traces, (ref, cand), strict=True))
    given, wanted = (t.tensors_of(c, Role.INPUT) for t, c in zip(traces, calls, strict=True))
    by_slot = {entry.slot: entry for entry in given} | {cand.slot: ref}
    for entry in wanted:
        source = by_slot.get(entry.slot)
        if source and len(source.shape) == len(entry.shape) and not entry.cached:
            yield key_of(entry), Feed(_with_channels_like(plain_values(source.read()), entry))


def _with_channels_like(values: Array, entry: Entry) -> Array:
    if values.ndim != 4 or dtype_named(entry.dtype).is_exact:
        return values
    if values.shape[1] == entry.shape[3] != values.shape[3]:
        return values.transpose(0, 2, 3, 1)
    is_last = values.shape[3] == entry.shape[1] != values.shape[1]
    return values.transpose(0, 3, 1, 2) if is_last else values


def searches_beams(alignment: Alignment) -> bool:
    """Whether the candidate moves its texts, and so its cache, from row to row."""
    return any(cand.has_beams for _, cand in _generations(alignment))


def _tokens(alignment: Alignment) -> Iterator[tuple[Key, Feed]]:
    """In a generation, every call gets the reference's tokens at its own positions."""
    for ref, cand in _generations(alignment):
        if ref.tokens and cand.is_generation and not (ref.has_beams or cand.has_beams):
            yield from _chunks(ref, cand)


def _generations(alignment: Alignment) -> Iterator[tuple[Histories, Histories]]:
    ref, cand = Side(alignment.reference), Side(alignment.candidate)
    roots = [(a, b) for a, b, _ in alignment.calls if a.parent is None and b.parent is None]
    for (a, b), *_ in grouped(roots, lambda calls: (calls[1].step, module_key(calls[1]))).values():
        yield _histories(ref, a), _histories(cand, b)


def _histories(side: Side, call: Call) -> Histories:
    calls = (c for c in side.roots(call.step) if module_key(c) == module_key(call))
    return Histories([ModelRun(side, call) for call in calls])


def _chunks(ref: Histories, cand: Histories) -> Iterator[tuple[Key, Feed]]:
    """Only where each side has one batch of texts, which it feeds row by row."""
    a, b = (
        {(token.row.index, token.depth): token.value for token in side.tokens}
        for side in (ref, cand)
    )
    prompts = [side.tokens[0].row.run.shape for side in (ref, cand)]
    openings = {token.row.run for side in (ref, cand) for token in side.tokens if not token.depth}
    if len(openings) > 2 or prompts[0][0] != prompts[1][0]:
        return
    rows, shared = range(prompts[0][0]), min(prompts[0][1], prompts[1][1])
    is_other_prompt = any(a[row, n] != b[row, n] for row in rows for n in range(shared))
    offset = prompts[0][1] - prompts[1][1] if is_other_prompt and ref.is_generation else 0
    for run, (*_, last) in grouped(cand.tokens, lambda token: token.row.run).items():
        first = last.depth - last.place
        depths = range(first and first + offset, last.depth + 1 + offset)
        if run.given and all((row, depth) in a for row in rows for depth in depths):
            yield key_of(run.given), Feed(np.array([[a[row, n] for n in depths] for row in rows]))

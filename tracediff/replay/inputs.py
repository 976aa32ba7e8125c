"""The reference's inputs, as each of the candidate's calls of the model should get them."""

from collections.abc import Iterator
from typing import NamedTuple

from tracediff.align.calls.generation import TokenStream
from tracediff.align.model import Alignment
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
    pairs = [pair for pair in alignment.pairs if pair.candidate.entry.stage is Stage.INPUTS]
    fitting = grouped(filter(can_be_fed, pairs), lambda p: key_of(p.candidate.entry))
    feeds = {key: Feed.of(parts) for key, parts in fitting.items()}
    for pair in pairs:
        if not pair.is_measurable:
            feeds |= _resized(alignment, *pair.entries)
    return feeds | dict(_tokens(alignment))


def _resized(alignment: Alignment, ours: Entry, theirs: Entry) -> Iterator[tuple[Key, Feed]]:
    """An input of another size is replaced whole, and so are its masks and the like."""
    traces = alignment.reference, alignment.candidate
    calls = (next(t.lineage(e.call)) for t, e in zip(traces, (ours, theirs), strict=True))
    given, wanted = (t.tensors_of(c, Role.INPUT) for t, c in zip(traces, calls, strict=True))
    by_slot = {entry.slot: entry for entry in given} | {theirs.slot: ours}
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


def _tokens(alignment: Alignment) -> Iterator[tuple[Key, Feed]]:
    """In a generation, every call gets the reference's tokens at its own positions."""
    sides = Side(alignment.reference), Side(alignment.candidate)
    roots = [(a, b) for a, b, _ in alignment.calls if a.parent is None and b.parent is None]
    for (a, b), *_ in grouped(roots, lambda calls: (calls[1].step, module_key(calls[1]))).values():
        ours, theirs = map(_stream, sides, (a, b))
        if ours and theirs and theirs.is_incremental and len(ours.tokens) == len(theirs.tokens):
            yield from _chunks(ours, theirs, sides[1])


def _stream(side: Side, call: Call) -> TokenStream | None:
    calls = [c for c in side.roots(call.step) if module_key(c) == module_key(call)]
    return TokenStream.of(side, calls)


def _chunks(ours: TokenStream, theirs: TokenStream, side: Side) -> Iterator[tuple[Key, Feed]]:
    prompts = ours.chunks[0].stop, theirs.chunks[0].stop
    shared = min(prompts)
    is_other_prompt = (ours.tokens[:, :shared] != theirs.tokens[:, :shared]).any()
    offset = prompts[0] - prompts[1] if is_other_prompt and ours.is_incremental else 0
    for chunk in theirs.chunks:
        entry = side.main_tensor(chunk.call, Role.INPUT)
        first, stop = chunk.first and chunk.first + offset, chunk.stop + offset
        if entry and stop <= ours.tokens.shape[1]:
            yield key_of(entry), Feed(ours.tokens[:, first:stop])

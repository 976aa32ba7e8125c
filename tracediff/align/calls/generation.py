"""Pairs the calls of two text generations by token position, however each was chunked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.calls.windows import Crop, Window
from tracediff.align.model import Parting, Shortfall
from tracediff.align.side import Side
from tracediff.align.tensors.masks import real_positions
from tracediff.config.settings import MaskRule
from tracediff.measure.layouts import Slice
from tracediff.measure.view import View
from tracediff.text import counted
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Call, Entry, Role
from tracediff.trace.sketch import sketch_of


@dataclass(frozen=True)
class _Chunk:
    """A call that was given the tokens from `first` to `stop`, those from `new` on being new."""

    call: Call
    first: int
    new: int
    stop: int

    def crop(self, start: int, stop: int, batch: int) -> Crop:
        return Crop(self.stop - self.first, start - self.first, stop - self.first, batch)


@dataclass(frozen=True)
class TokenStream:
    """The tokens that one side's model was given, call after call."""

    side: Side
    chunks: Sequence[_Chunk]
    tokens: Array
    is_incremental: bool

    @classmethod
    def of(cls, side: Side, calls: Sequence[Call]) -> "TokenStream | None":
        chunks: list[_Chunk] = []
        tokens = np.zeros((0, 0), np.int64)
        for call in calls:
            entry = side.main_tensor(call, Role.INPUT)
            if not entry or len(entry.shape) != 2 or dtype_named(entry.dtype).kind != "integer":
                return None
            if sketch_of(entry):
                return None
            given, known = entry.read().astype(np.int64), tokens.shape[1]
            if not chunks or (given.shape[1] > known and np.array_equal(given[:, :known], tokens)):
                first, tokens = 0, given
            elif len(given) == len(tokens) and _continues(side, call, chunks[0], given):
                first, tokens = known, np.concatenate([tokens, given], axis=1)
            else:
                return None
            chunks.append(_Chunk(call, first, known, tokens.shape[1]))
        return cls(side, chunks, tokens, is_incremental=len(chunks) > 1)

    def token(self, row: int, position: int) -> View:
        chunk = next(chunk for chunk in self.chunks if chunk.new <= position < chunk.stop)
        entry, place = self.side.main_tensor(chunk.call, Role.INPUT), position - chunk.first
        assert entry is not None
        return View(entry).then(Slice(0, row, row + 1), Slice(1, place, place + 1))

    def output(self, position: int) -> Entry | None:
        chunk = next(chunk for chunk in self.chunks if chunk.new <= position < chunk.stop)
        return self.side.main_tensor(chunk.call, Role.OUTPUT)

    def scores(self, row: int, position: int) -> Array | None:
        """The logits from which the token after `position` was chosen."""
        chunk = next(chunk for chunk in self.chunks if chunk.new <= position < chunk.stop)
        entry = self.side.main_tensor(chunk.call, Role.OUTPUT)
        if (
            entry is None
            or sketch_of(entry)
            or entry.fingerprint_of
            or entry.shape[:1] != (len(self.tokens),)
            or len(entry.shape) not in (2, 3)
        ):
            return None
        rows = View(entry).elements()[row].reshape(-1, entry.shape[-1])
        from_end = chunk.stop - position
        return rows[-from_end].astype(np.float64) if from_end <= len(rows) else None


def _continues(side: Side, call: Call, opening: _Chunk, given: Array) -> bool:
    """Whether a call goes on from the last, rather than starting on another batch."""
    has_cache = any(entry.cached for entry in side.tensors(call, Role.INPUT))
    return has_cache or (given.shape[1] == 1 and opening.stop > 1)


@dataclass(frozen=True)
class Generation:
    reference: TokenStream
    candidate: TokenStream
    partings: Sequence[Parting]
    """For each row in which the tokens part, the first place. The earliest comes first."""

    @classmethod
    def between(
        cls, sides: tuple[Side, Side], ours: Sequence[Call], theirs: Sequence[Call]
    ) -> "Generation | None":
        if len(ours) == len(theirs) == 1:
            return None
        a, b = TokenStream.of(sides[0], ours), TokenStream.of(sides[1], theirs)
        if a is None or b is None or len(a.tokens) != len(b.tokens):
            return None
        return cls(a, b, sorted(_partings(a, b), key=lambda parting: parting.position))

    def shortfall(self) -> Shortfall | None:
        last, reached = self.reference.chunks[-1], self.candidate.tokens.shape[1]
        # Some decoding loops work one token ahead of what they return.
        is_ahead = self.reference.is_incremental and last.stop - last.new == 1
        if self.partings or last.stop - is_ahead <= reached:
            return None
        return Shortfall(last.call, f"the last {counted(last.stop - reached, 'token')}")

    def windows(self, mask: MaskRule) -> Iterator[tuple[Call, Call, Window]]:
        batch, length = self.reference.tokens.shape
        ends = np.full(batch, length)
        for parting in self.partings:
            ends[parting.row] = parting.position
        for a in self.reference.chunks:
            inputs = self.reference.side.tensors(a.call, Role.INPUT)[1:]
            real = real_positions(inputs, (batch, a.stop), mask)
            if real is not None and real.shape[1] != a.stop:
                real = None
            for b in self.candidate.chunks:
                start, stop = max(a.new, b.new), min(a.stop, b.stop)
                # A call in which the first row parts is compared in full up to there.
                stop = min(stop, int(ends.min() if start < ends.min() else ends.max()))
                if start < stop:
                    ours, theirs = (chunk.crop(start, stop, batch) for chunk in (a, b))
                    inside = None if real is None else real[:, start:stop]
                    if has_parted := start >= ends.min():
                        alike = np.arange(start, stop) < ends[:, None]
                        inside = alike if inside is None else alike & inside
                    window = Window(
                        ours, theirs, inside, follows_tokens=True, has_parted=bool(has_parted)
                    )
                    yield a.call, b.call, window


def _partings(a: TokenStream, b: TokenStream) -> Iterator[Parting]:
    length = min(a.tokens.shape[1], b.tokens.shape[1])
    differs = a.tokens[:, :length] != b.tokens[:, :length]
    prompt = max((side.chunks[0].stop for side in (a, b) if side.is_incremental), default=0)
    if not differs[:, :prompt].any():  # Or else the comparison of inputs will report it.
        for row in np.flatnonzero(differs.any(axis=1)):
            yield _parting(a, b, int(row), int(differs[row].argmax()))


def _parting(a: TokenStream, b: TokenStream, row: int, position: int) -> Parting:
    chosen = int(a.tokens[row, position]), int(b.tokens[row, position])
    ours, theirs = a.scores(row, position - 1), b.scores(row, position - 1)
    margin = noise = None
    if ours is not None and theirs is not None and max(chosen) < len(ours) == len(theirs):
        with np.errstate(invalid="ignore"):
            margin = float(abs(ours[chosen[0]] - ours[chosen[1]]))
            noise = float(np.abs(ours - theirs)[list(chosen)].max())
    opening, tokens = a.chunks[0].call, (a.token(row, position), b.token(row, position))
    place = opening.step, position, row
    return Parting(*place, *chosen, margin, noise, opening.brief, tokens, a.output(position - 1))

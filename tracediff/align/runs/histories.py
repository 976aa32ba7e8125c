"""Follows a decoding loop, to know which tokens each token comes after."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.padding import Padding
from tracediff.align.runs.model import ModelRun, Row
from tracediff.measure.layouts import Slice
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import CHANGED, Entry, Role


@dataclass(eq=False, slots=True)
class Token:
    """A token, in the run that is the first to be given it."""

    row: Row
    place: int
    value: int
    before: "Token | None"
    depth: int
    is_opening: bool
    """Whether it is in the first run of its text."""
    is_prompt: bool = False
    is_draft: bool = False
    """Whether it was only a guess, which may have been taken back."""

    @property
    def view(self) -> View:
        assert self.row.run.given is not None
        return self.row.of(self.row.run.given).then(Slice(1, self.place, self.place + 1))

    def scores(self) -> Array | None:
        """The logits from which the next token is chosen."""
        run, entry = self.row.run, self.row.run.output
        if entry is None or View(entry).is_sampled or View(entry).is_condensed:
            return None
        if entry.shape[:1] != run.shape[:1] or len(entry.shape) not in (2, 3):
            return None
        rows = View(entry).elements()[self.row.index].reshape(-1, entry.shape[-1])
        from_end = run.shape[1] - self.place
        return rows[-from_end].astype(np.float64) if from_end <= len(rows) else None

    def history(self) -> Iterator["Token"]:
        """Itself, and those before it, backwards."""
        token: Token | None = self
        while token:
            yield token
            token = token.before


class Histories:
    """All the tokens of one side. Beams and drafts make a tree of them."""

    def __init__(self, runs: Sequence[ModelRun], padding: Padding = Padding.KEPT) -> None:
        self.tokens: list[Token] = []
        self.is_generation = self.has_beams = False
        self._padding = padding
        self._previous: ModelRun | None = None
        self._ends: list[Token | None] = []
        for run in runs if all(run.tokens is not None for run in runs) else ():
            self._add(run)
        if self.is_generation:
            self._mark_last_drafts()

    def _add(self, run: ModelRun) -> None:
        assert run.tokens is not None
        ends = []
        for row, (before, known) in zip(run.rows, self._continued(run), strict=True):
            if before:
                self.is_generation = True
                self.has_beams |= len(run.rows) == len(self._ends) and before.row.index != row.index
                for token in before.history() if before.is_opening else ():
                    token.is_prompt = True
            is_opening = before is None
            for place in self._places(row)[known:]:
                value, depth = int(run.tokens[row.index, place]), before.depth + 1 if before else 0
                self.tokens.append(before := Token(row, place, value, before, depth, is_opening))
            ends.append(before)
        self._previous, self._ends = run, ends

    def _places(self, row: Row) -> list[int]:
        assert row.run.tokens is not None
        return self._padding.real_places(row.run.tokens, row.run.real, row.index)

    def _continued(self, run: ModelRun) -> list[tuple[Token | None, int]]:
        """For each row, the token that it goes on from, and how many it is given once more."""
        previous, ends = self._previous, self._ends
        if previous is None:
            return [(None, 0)] * len(run.rows)
        if run.first_position is not None:
            kept = (t for t in reversed(self.tokens) if t.depth == run.first_position - 1)
            return [(next(kept, None), 0)] * len(run.rows)
        if any(entry.cached and entry.size for entry in run.inputs):
            if origins := _origins_in_cache(previous, run):
                return [(_taken_back(ends[row], count), 0) for row, count in origins]
        elif grown := self._grown(run):
            return grown
        elif run.shape[1] > 1 or not self._may_hide_a_cache(previous):
            return [(None, 0)] * len(run.rows)
        ends = ends * len(run.rows) if len(ends) == 1 else ends
        return [
            (end, 0) for end in (ends if len(ends) == len(run.rows) else [None] * len(run.rows))
        ]

    def _may_hide_a_cache(self, previous: ModelRun) -> bool:
        """Whether a lone token goes on from the last run, though no cache is seen to be given."""
        shows_cache = any(e.cached for e in previous.side.tensors(previous.call, Role.OUTPUT))
        ends = list(filter(None, self._ends))
        was_given_all = any(not end.is_opening and end.place >= end.depth for end in ends)
        is_decoding = any(end.depth for end in ends) and _predicts_tokens(previous)
        return is_decoding and not (shows_cache or was_given_all)

    def _grown(self, run: ModelRun) -> list[tuple[Token | None, int]]:
        """With no cache, each row is one of the last run's with more tokens."""
        assert run.tokens is not None
        if not _predicts_tokens(run):
            return []
        texts = [end and [token.value for token in end.history()][::-1] for end in self._ends]
        found: list[tuple[Token | None, int]] = []
        for row in run.rows:
            own = run.tokens[row.index, self._places(row)].tolist()
            fitting = [n for n, t in enumerate(texts) if t and own[: len(t)] == t != own]
            if not fitting:
                return []
            ends = (self._ends[n] for n in sorted(fitting, key=lambda n: n != row.index))
            end = next((x for x in ends if x and x.row.has_context_of(row)), self._ends[fitting[0]])
            found.append((end, end.depth + 1 if end else 0))
        return found

    def _mark_last_drafts(self) -> None:
        """Marks as speculative drafts the tokens after the first in each row of the last run.

        Only if that first token was the greedy choice. No later run shows which drafts were kept.
        """
        for end in filter(None, self._ends):
            *rest, first = (token for token in end.history() if token.row == end.row)
            scores = first.before.scores() if rest and first.before else None
            if scores is not None and scores.argmax() == first.value:
                for token in rest:
                    token.is_draft = True


def _predicts_tokens(run: ModelRun) -> bool:
    """Whether it has an output for each place, or is wide enough to score each of its tokens."""
    shape = run.output and View(run.output).original_shape
    return bool(
        shape and run.tokens is not None and (len(shape) > 2 or shape[-1] > run.tokens.max())
    )


def _taken_back(end: Token | None, count: int) -> Token | None:
    for _ in range(count):
        if end:
            end.is_draft, end = True, end.before
    return end


def _origins_in_cache(previous: ModelRun, run: ModelRun) -> list[tuple[int, int]]:
    """For each row, which of the last run's rows its cache is, and how many tokens were cut off."""
    given = _caches(run, Role.INPUT)
    left, grown = _caches(previous, Role.OUTPUT), _caches(run, Role.OUTPUT)
    for slot in reversed([slot for slot in given if slot in left and slot in grown]):
        own, whole = given[slot], left[slot]
        growth = [after - now for now, after in zip(own.shape, grown[slot].shape, strict=False)]
        if sorted(growth) != [0] * (len(whole.shape) - 1) + [run.shape[1]]:
            continue
        axis = growth.index(run.shape[1])
        if not (axis and 0 < own.shape[axis] <= whole.shape[axis]):
            continue
        kept = [row.tobytes() for row in View(whole).then(Slice(axis, 0, own.shape[axis])).read()]
        rows = [row.tobytes() for row in own.read()]
        if set(rows) <= set(kept):
            origins = (n if kept[n : n + 1] == [x] else kept.index(x) for n, x in enumerate(rows))
            return [(origin, whole.shape[axis] - own.shape[axis]) for origin in origins]
    return []


def _caches(run: ModelRun, role: Role) -> Mapping[str, Entry]:
    entries = (e for e in run.side.tensors(run.call, role) if e.cached and not View(e).is_sampled)
    return {
        entry.slot.removeprefix(CHANGED).partition(".")[2]: entry
        for entry in entries
        if entry.shape[:1] == run.shape[:1] and not dtype_named(entry.dtype).is_exact
    }

"""A run of a model as the rows that it was given, and the links between two sides' rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from tracediff.align.model import Shortfall, TokenMismatch
from tracediff.align.padding import is_mask
from tracediff.align.side import Side
from tracediff.measure.layouts import Slice
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import FIRST_POSITION, Call, Entry, Role

_POSITIONS = re.compile(r"position|^pos(_ids?)?$", re.IGNORECASE)
_SEGMENTS = re.compile(r"segment|document|doc_id|seq_idx", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class ModelRun:
    """One root call of a model, as a batch of rows."""

    side: Side
    call: Call
    mask: Array | None = None
    """True at the real tokens, if there is padding. With a cache it may cover earlier ones too."""

    @cached_property
    def given(self) -> Entry | None:
        return self.side.main_tensor(self.call, Role.INPUT)

    @cached_property
    def output(self) -> Entry | None:
        return self.side.main_tensor(self.call, Role.OUTPUT)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.given.shape if self.given else ()

    @property
    def rows(self) -> list["Row"]:
        return [Row(self, index) for index in range(self.shape[0] if self.shape else 0)]

    @property
    def is_batch(self) -> bool:
        """Whether it has rows that can be read, and that its output has too."""
        if not (self.given and self.given.size and self.shape and self.output):
            return False
        is_sampled = View(self.given).is_sampled
        return not is_sampled and (self.shape[0] == 1 or self.shape[0] in self.output.shape[:2])

    @cached_property
    def tokens(self) -> Array | None:
        entry = self.given
        if not entry or len(entry.shape) != 2 or dtype_named(entry.dtype).kind != "integer":
            return None
        return None if View(entry).is_sampled or not entry.size else entry.read().astype(np.int64)

    @cached_property
    def real(self) -> Array:
        mask, (rows, length) = self.mask, self.shape[:2]
        fits = mask is not None and len(mask) == rows and mask.shape[1] >= length
        return mask[:, -length:] if mask is not None and fits else np.ones((rows, length), bool)

    @cached_property
    def context(self) -> Entry | None:
        """The largest other input that each row is computed from, such as an encoder's output."""
        others = (e for e in self.inputs if e is not self.given and not (e.cached or is_mask(e)))
        telling = (e for e in others if not (View(e).is_sampled or _POSITIONS.search(e.slot)))
        own = (
            e for e in telling if e.size and e.shape[:1] == self.shape[:1] and e.slot != "labels"
        )
        return max(own, key=lambda e: (not dtype_named(e.dtype).is_exact, e.size), default=None)

    @cached_property
    def starts(self) -> Array:
        """True where a packed row goes on to another document."""
        found = np.zeros(self.shape, bool)
        for entry in (e for e in self.inputs if e.shape == self.shape and not View(e).is_sampled):
            if _POSITIONS.search(entry.slot):
                found[:, 1:] |= np.diff(entry.read().astype(np.int64)) <= 0
            elif _SEGMENTS.search(entry.slot):
                found[:, 1:] |= np.diff(entry.read().astype(np.int64)) != 0
        return found

    @property
    def first_position(self) -> int | None:
        """Stated by a decoder that keeps its cache to itself, and scores only the tokens asked."""
        position = self.call.settings.get(FIRST_POSITION)
        return position if isinstance(position, int) else None

    @property
    def is_evaluation(self) -> bool:
        return self.side.is_evaluation(self.call)

    @property
    def inputs(self) -> Sequence[Entry]:
        return self.side.tensors(self.call, Role.INPUT)


@dataclass(frozen=True)
class Row:
    """One sample of a run's batch."""

    run: ModelRun
    index: int

    @property
    def tokens(self) -> Array:
        assert self.run.tokens is not None
        return np.asarray(self.run.tokens[self.index])

    def of(self, entry: Entry) -> View:
        return View(entry).then(Slice(0, self.index, self.index + 1))

    def has_context_of(self, other: "Row") -> bool:
        """Whether two rows of one side were given the very same."""
        entries = self.run.context, other.run.context
        if entries[0] is None or entries[1] is None:
            return True
        return np.array_equal(self.of(entries[0]).read(), other.of(entries[1]).read())

    def documents(self) -> Iterator[range]:
        """The places of each stretch of real tokens that is a text of its own."""
        real = self.run.real[self.index]
        ends = np.flatnonzero((real[1:] != real[:-1]) | self.run.starts[self.index, 1:]) + 1
        return (range(a, b) for a, b in pairwise([0, *ends.tolist(), len(real)]) if real[a])


@dataclass(frozen=True)
class RowLink:
    """Two rows that match: whole, or at some places, which the candidate has `shift` later."""

    ref: Row
    cand: Row
    places: range | None = None
    shift: int = 0


@dataclass
class RunMatches:
    """What corresponds among the runs of one model on the two sides, and what does not."""

    links: list[RowLink] = field(default_factory=list)
    whole_runs: list[tuple[ModelRun, ModelRun]] = field(default_factory=list)
    """Those that pair as they are."""
    token_mismatches: list[TokenMismatch] = field(default_factory=list)
    shortfalls: list[Shortfall] = field(default_factory=list)
    is_generation: bool = False

"""The layouts that a result may have: those that the alignment found for what it was made of."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tracediff.align.model import Pair, PairKind
from tracediff.align.sampling import Sampler
from tracediff.align.side import Side
from tracediff.grouping import grouped
from tracediff.measure.layouts import Permute, Reshape, Slice
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Entry, Outlet, Role
from tracediff.trace.stages import Stage

_AT_THE_ENDS = (Stage.INPUTS, Stage.LOGITS)


class ResultLayouts:
    """Any result may be reshaped, but only transposed if its sources are."""

    def __init__(self, sides: Sequence[Side], pairs: Sequence[Pair], sampler: Sampler) -> None:
        self._sides, self._sampler = sides, sampler
        weights = [p for p in pairs if p.reference.entry.role in (Role.PARAMETER, Role.BUFFER)]
        ends = [pair for pair in pairs if pair.reference.entry.stage in _AT_THE_ENDS]
        self._weights = grouped(weights, lambda pair: _sizes(pair.reference.entry))
        self._are_ends_transposed = any(map(_is_transposed, ends))
        self._transposed_ranks = {
            rank
            for rank, own in grouped(weights, lambda p: len(p.reference.entry.shape)).items()
            if 2 * sum(map(_is_transposed, own)) > len(own)
        }
        usual = (pair for pair in pairs if not (_is_transposed(pair) and self._is_odd(pair)))
        self._compared = {_bits(*pair.entries) for pair in usual}

    def is_compared(self, ref: Entry, cand: Entry) -> bool:
        """Whether the two are copies of tensors that are compared with each other already."""
        return _bits(ref, cand) in self._compared

    def views(self, ref: Entry, cand: Entry, padding: Array | None) -> tuple[View, View]:
        """In the layout that fits best. If none may be had, their shapes differ."""
        a, b = self._without_prompt(0, ref, cand), self._without_prompt(1, cand, ref)
        weights = self._weights.get(_sizes(ref), ())
        may_transpose = self._are_ends_transposed
        if weights:
            may_transpose |= ref.shape != cand.shape or len(ref.shape) in self._transposed_ranks
            may_transpose |= _holder(ref) in self._transposed_holders
        fits = self._sampler.fits(a, b, padding)
        options = [fit.candidate for fit in fits if may_transpose or not fit.order]
        options += [
            View(cand, pair.candidate.layout)
            for pair in weights
            if [entry.shape for entry in pair.entries] == [ref.shape, cand.shape]
            if pair.candidate.shape == a.shape and not self._is_odd(pair)
        ]
        return a, min(options, key=lambda x: self._sampler.distance(a, x, padding), default=b)

    def _is_odd(self, pair: Pair) -> bool:
        """Whether it is a square weight that is transposed, though its like are not."""
        ref, cand = pair.entries
        is_square = ref.role is Role.PARAMETER and ref.shape == cand.shape
        is_used = self._sides[0].user_of((ref.root, ref.path)) == (
            ref.root,
            ref.path.rpartition(".")[0],
        )
        return is_square and not is_used and len(ref.shape) not in self._transposed_ranks

    @cached_property
    def _transposed_holders(self) -> set[str]:
        """The files and containers in which some shape shows that the sides keep other layouts."""
        ref, cand = ({e.slot: e for e in side.trace if e.outlet} for side in self._sides)
        both = ((ref[slot], cand[slot]) for slot in ref.keys() & cand.keys())
        return {_holder(a) for a, b in both if a.shape != b.shape and _sizes(a) == _sizes(b)}

    def _without_prompt(self, side: int, own: Entry, other: Entry) -> View:
        """Generated tokens, without the whole prompt if only this side delivers that too."""
        view, trace = View(own), self._sides[side].trace
        is_longer = own.size > other.size and own.shape and dtype_named(own.dtype).is_exact
        prompt = next((e for e in trace if e.stage is Stage.INPUTS), None) if is_longer else None
        if prompt is None or prompt.size != own.size - other.size or view.is_sampled:
            return view
        rows = prompt.shape[0] if len(prompt.shape) > 1 else 1
        if not (prompt.size and own.size % rows == 0) or View(prompt).is_sampled:
            return view
        text, length = view.then(Reshape((rows, own.size // rows))), prompt.size // rows
        is_prompt = np.array_equal(text.read()[:, :length].ravel(), prompt.read().ravel())
        return text.then(Slice(1, length, text.shape[1])) if is_prompt and other.size else view


def _is_transposed(pair: Pair) -> bool:
    is_moved = any(isinstance(step, Permute) for step in pair.candidate.layout)
    return is_moved and pair.kind is not PairKind.REORDERED_CHANNELS


def _holder(result: Entry) -> str:
    return result.slot.partition(":" if result.outlet is Outlet.FILE else ".")[0]


def _sizes(entry: Entry) -> tuple[int, ...]:
    return tuple(sorted(size for size in entry.shape if size != 1))


def _bits(ref: Entry, cand: Entry) -> object:
    return ref.checksum, cand.checksum, _sizes(ref), _sizes(cand)

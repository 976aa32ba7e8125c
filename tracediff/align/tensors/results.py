"""Pairs what two programs make of their models' outputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

import numpy as np

from tracediff.align.model import Pair, Parting
from tracediff.align.sampling import Sampler, as_plain_floats
from tracediff.align.side import Side
from tracediff.align.tensors.masks import real_in, spread_mask
from tracediff.align.tensors.row_order import like_their_sources
from tracediff.grouping import grouped
from tracediff.measure.layouts import Reshape
from tracediff.measure.view import View
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Entry, Role
from tracediff.trace.operation_names import MOVES, NUMPY
from tracediff.trace.operations import DRAW, Operation
from tracediff.trace.sketch import sketch_of

CHOSEN_TOKENS = "tokens chosen from logits that agree"

_EQUAL = 1e-4
_STATISTICS = {"abs", "mean", "sum", "max", "min", "std", "var", "norm", "median"}
_QUIET_LOGITS = 1e-3
"""With more error than this, a tie that no tensor shows may have tipped, as after a penalty."""


@dataclass(frozen=True, eq=False)
class _Result:
    entry: Entry
    sources: frozenset[Entry]
    """The outputs that it descends from, as the reference has them wherever they are paired."""
    recipe: Sequence[Operation]

    @property
    def form(self) -> object:
        is_exact = dtype_named(self.entry.dtype).is_exact
        return self.sources, is_exact, tuple(sorted(n for n in self.entry.shape if n != 1))

    @property
    def is_unwatched(self) -> bool:
        return any(operation.name == NUMPY for operation in self.recipe)

    @property
    def is_glance(self) -> bool:
        """Whether it is only some elements or a statistic, of which each script prints its own."""
        if self.is_unwatched:
            return True  # For all that is known of it.
        if self.entry.size > 1:
            return all(operation.name in MOVES for operation in self.recipe)
        is_plain = all(x.name in MOVES or x.name in _STATISTICS for x in self.recipe)
        return is_plain or dtype_named(self.entry.dtype).is_exact

    @property
    def is_gathered(self) -> bool:
        """Whether its rows may have been put in an order of their own."""
        last = self.recipe[-1] if self.recipe else None
        return bool(last and last.name == "index" and last.operands[1:])

    @property
    def names(self) -> set[str]:
        """Its variable, and the statement that made it."""
        statement = self.recipe[-1].lines[0].text if self.recipe and self.recipe[-1].lines else ""
        return {self.entry.slot, statement} - {""}


class ResultPairer:
    def __init__(self, sides: tuple[Side, Side], pairs: Sequence[Pair], sampler: Sampler) -> None:
        self._sides, self._sampler = sides, sampler
        self._paired = {entry for pair in pairs for entry in pair.entries}
        self._outputs = [p for p in pairs if p.reference.entry.role is Role.OUTPUT]
        self._partners: dict[Entry, set[Entry]] = defaultdict(set)
        for pair in self._outputs:
            self._partners[pair.candidate.entry].add(pair.reference.entry)

    def pairs(self) -> Iterator[Pair]:
        ours, theirs = map(self._results, self._sides)
        found = list(self._counterparts(ours, theirs))
        taken = {result for a, b, _ in found for result in (a, b)}
        for a, b, why in found:
            yield from self._pairs(a.entry, b.entry, a.sources, why)
        yield from _other_lengths(*([r for r in side if r not in taken] for side in (ours, theirs)))
        for side, (own, others) in enumerate(((ours, theirs), (theirs, ours))):
            yield from self._with_outputs(side, [r for r in own if r not in taken], others)

    def chosen_tokens(self, parting: Parting) -> Pair | None:
        """Tokens that part are the sampling code's fault, unless chance can have parted them."""
        if parting.is_near_tie or parting.is_after_training or parting.tokens is None:
            return None
        if parting.noise is None or not parting.noise <= _QUIET_LOGITS:
            return None
        a, b = map(self._result, self._sides, (view.entry for view in parting.tokens))
        if a.sources and b.sources:
            return Pair(*parting.tokens, CHOSEN_TOKENS) if _draw_alike(a, b) else None
        ours, theirs = (self._choices(side, parting) for side in (0, 1))
        for x, y in product(ours[-1:], theirs[-1:]):
            if _draw_alike(x, y) and x.entry.size == y.entry.size and not self._are_equal(x, y):
                views = (View(z.entry).then(Reshape((z.entry.size,))) for z in (x, y))
                return Pair(next(views), next(views), CHOSEN_TOKENS)
        return None

    def _choices(self, side: int, parting: Parting) -> list[_Result]:
        """A token that is fed back as a Python number has left the tensor that chose it behind."""
        assert parting.tokens is not None
        fed, token = parting.tokens[side].entry, parting.tokens[side].read().item()
        chosen = (e for e in self._sides[side].trace if e.role is Role.RESULT)
        alike = (e for e in chosen if e.size == fed.shape[0] and token in e.read())
        results = (self._result(self._sides[side], entry) for entry in (fed, *alike))
        return [r for r in results if parting.scores in r.sources and r.entry.size == fed.shape[0]]

    def _counterparts(
        self, ours: Sequence[_Result], theirs: Sequence[_Result]
    ) -> Iterator[tuple[_Result, _Result, str]]:
        rivals = grouped(theirs, _form)
        groups = [(own, rivals.get(form, [])) for form, own in grouped(ours, _form).items()]
        taken: set[_Result] = set()
        tests = (("the same values", self._are_equal), ("the same name", _are_namesakes))
        for (why, holds), (own, others) in product(tests, groups):
            for a, b in product(own, others):
                if taken.isdisjoint((a, b)) and _draw_alike(a, b) and holds(a, b):
                    taken.update((a, b))
                    yield a, b, f"results with {why}"
        # Beside a result that both scripts make, whatever else they leave is their own affair.
        settled = {result.sources for result in taken if not result.is_glance}
        for group in groups:
            own, others = ([r for r in side if not r.is_unwatched] or side for side in group)
            if len(own) == len(others) == 1 and own[0].sources not in settled:
                a, b = own[0], others[0]
                if not (a in taken or (a.is_glance and b.is_glance)) and _draw_alike(a, b):
                    yield a, b, "each side's only such result"

    def _with_outputs(
        self, side: int, lone: Sequence[_Result], others: Sequence[_Result]
    ) -> Iterator[Pair]:
        """One side's model may do what the other side's script does."""
        busy, other = {result.sources for result in others if not result.is_glance}, 1 - side
        for result, *rivals in grouped((r for r in lone if not r.is_glance), _form).values():
            only_collects = all(x.name in (*MOVES, "stack", "concatenate") for x in result.recipe)
            if rivals or only_collects or result.sources in busy or _draws(result):
                continue
            pairs = (pair for pair in self._outputs if pair.reference.entry in result.sources)
            runs = {pair.entries[other].call for pair in pairs}
            outputs = [
                entry
                for entry in self._sides[other].model_outputs
                if entry.call in runs and entry not in self._paired
                if _Result(entry, result.sources, ()).form == result.form
            ]
            if len(outputs) == 1:
                a, b = (outputs[0], result.entry) if side else (result.entry, outputs[0])
                yield from self._pairs(
                    a, b, result.sources, "a result that the other model returns"
                )

    def _are_equal(self, a: _Result, b: _Result) -> bool:
        return self._sampler.nearest(View(a.entry), View(b.entry)) <= _EQUAL

    def _pairs(self, ours: Entry, theirs: Entry, sources: frozenset[Entry], why: str) -> list[Pair]:
        """Where the models had their rows in other places, a result may still have them there."""
        whole = self._pair(ours, theirs, sources, why)
        outputs = [pair for pair in self._outputs if pair.reference.entry in sources]
        parts = list(like_their_sources((ours, theirs), outputs, why))
        if all(part.reference.layout == part.candidate.layout for part in parts):
            return [whole]
        if not all(part.is_measurable for part in parts) or self._distance([whole]) <= _EQUAL:
            return [whole]
        if ours.shape[:1] == ours.shape[1:] and _is_symmetric(ours) and _is_symmetric(theirs):
            return []  # Each row's likeness to each other has moved along both axes.
        return min([whole], parts, key=self._distance)

    def _distance(self, pairs: Sequence[Pair]) -> float:
        measurable = (pair for pair in pairs if pair.is_measurable)
        gaps = [
            self._sampler.distance(p.reference, p.candidate, real_in(p.keep)) for p in measurable
        ]
        return fmean(gaps) if gaps else 2.0

    def _pair(self, ours: Entry, theirs: Entry, sources: frozenset[Entry], why: str) -> Pair:
        masks = (real_in(p.keep) for p in self._outputs if p.reference.entry in sources)
        real = next(masks, None) if len(sources) == 1 else None
        fits = self._sampler.fits(View(ours), View(theirs), real)
        best = min(fits, key=lambda fit: fit.distance).candidate if fits else View(theirs)
        return Pair(View(ours), best, why, spread_mask(real, ours.shape))

    def _results(self, side: Side) -> list[_Result]:
        """Of several with the same bits, the one that has a name."""
        entries = sorted((e for e in side.trace if e.role is Role.RESULT), key=lambda e: not e.slot)
        results = (self._result(side, entry) for entry in entries if entry.size)
        whole = (r for r in results if r.sources and not any(map(side.graph.is_cut, r.recipe)))
        alike = grouped(whole, lambda result: (result.sources, result.entry.checksum))
        found = [first for first, *_ in alike.values()]
        # Rows that were put back in order are no result in the order that they had before.
        earlier = {(x.id, r.entry.shape) for r in found if r.is_gathered for x in r.recipe[:-1]}
        return [r for r in found if (r.entry.made_by, r.entry.shape) not in earlier]

    def _result(self, side: Side, entry: Entry) -> _Result:
        outputs: Mapping[int, Entry] = side.outputs_by_maker
        if (maker := side.graph.maker(entry)) is None:
            return _Result(entry, frozenset(), ())
        reached = (outputs[x.id] for x in side.graph.behind(maker, outputs) if x.id in outputs)
        sources = frozenset(x for own in reached for x in self._partners.get(own, [own]))
        ends = side.root_tensors_by_maker.keys() - {maker.id} | outputs.keys()
        recipe = [x for x in side.graph.behind(maker, ends) if x.id not in ends]
        return _Result(entry, sources, recipe)


def _is_symmetric(entry: Entry) -> bool:
    values = as_plain_floats(entry.read()) if not sketch_of(entry) else np.eye(1)
    return values.shape == values.T.shape and np.allclose(values, values.T, 0.02, 1e-5)


def _form(result: _Result) -> object:
    return result.form


def _are_namesakes(a: _Result, b: _Result) -> bool:
    return bool(a.names & b.names)


def _draws(result: _Result) -> list[object]:
    return [x.scalars[DRAW] for x in result.recipe if DRAW in x.scalars]


def _draw_alike(a: _Result, b: _Result) -> bool:
    """One side's recipe may reach further back, as when it keeps all its tokens in one tensor."""
    few, many = sorted((_draws(a), _draws(b)), key=len)
    return few == many[-len(few) :] and all(few)


def _other_lengths(ours: Sequence[_Result], theirs: Sequence[_Result]) -> Iterator[Pair]:
    """Generated tokens, of which one side delivers more. A prompt before them is no matter."""
    a, b = (
        [r for r in side if len(r.sources) > 1 and dtype_named(r.entry.dtype).kind == "integer"]
        for side in (ours, theirs)
    )
    for x, y in product(a, b):
        is_only = len(a) == len(b) == 1
        if x.sources & y.sources and (is_only or _are_namesakes(x, y)):
            short, long = sorted((np.atleast_2d(r.entry.read()) for r in (x, y)), key=np.size)
            length = short.shape[-1]
            if short.shape[:-1] != long.shape[:-1] or np.array_equal(short, long[..., -length:]):
                continue
            starts = range(long.shape[-1] - length)
            if any(np.array_equal(short, long[..., n : n + length]) for n in starts):
                yield Pair(View(x.entry), View(y.entry), "generated tokens")

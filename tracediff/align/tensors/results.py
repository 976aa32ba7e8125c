"""Pairs what two programs make of their models' outputs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, product
from statistics import fmean

import numpy as np

from tracediff.align.model import Pair, PairKind, TokenMismatch
from tracediff.align.padding import real_in, spread_mask
from tracediff.align.sampling import UNRELATED, Sampler, as_plain_floats
from tracediff.align.side import Side
from tracediff.align.tensors.result_layouts import ResultLayouts
from tracediff.align.tensors.result_names import have_like_runs, is_printed, namesakes
from tracediff.grouping import grouped
from tracediff.measure.layouts import Reshape, Slice
from tracediff.measure.view import View
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import BLANK, Descends, Entry, Outlet, Role
from tracediff.trace.operation_names import MOVES, NUMPY
from tracediff.trace.operations import DRAW, Operation
from tracediff.trace.stages import Stage

_CHOSEN_TOKENS = "tokens chosen from logits that agree"

_EQUAL = 1e-4
_STATISTICS = {"abs", "mean", "sum", "max", "min", "std", "var", "norm", "median"}
_OTHER_ORDER = "the same variable, with its rows in another order"


@dataclass(frozen=True, eq=False)
class _Result:
    """A tensor that a script made of its model's outputs, and how."""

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
    def is_excerpt(self) -> bool:
        """Whether it is only some elements or a statistic, of which each script prints its own."""
        if self.is_unwatched:
            return True  # For all that is known of it.
        if self.entry.size > 1:
            return all(operation.name in MOVES for operation in self.recipe)
        is_plain = all(x.name in MOVES or x.name in _STATISTICS for x in self.recipe)
        return is_plain or dtype_named(self.entry.dtype).is_exact

    @property
    def is_copy(self) -> bool:
        return all(operation.name in MOVES for operation in self.recipe[-1:])

    @property
    def is_gathered(self) -> bool:
        """Whether its rows may have been put in an order of their own."""
        last = self.recipe[-1] if self.recipe else None
        return bool(last and last.name == "index" and last.operands[1:])

    @property
    def names(self) -> set[str]:
        """Its variable, and the statement that made it if none of that was blanked."""
        statement = self.recipe[-1].lines[0].text if self.recipe and self.recipe[-1].lines else ""
        return {self.entry.slot, "" if BLANK in statement else statement} - {""}


class ResultPairer:
    """Pairs the two scripts' results: by their names, and the rest by their sources."""

    def __init__(self, sides: tuple[Side, Side], pairs: Sequence[Pair], sampler: Sampler) -> None:
        self._sides, self._sampler = sides, sampler
        self._pairs_so_far = list(pairs)
        firm = (pair for pair in pairs if not self._is_by_place_alone(pair))
        self._paired = {entry for pair in firm for entry in pair.entries}
        self._outputs = [p for p in pairs if p.reference.entry.role is Role.OUTPUT]
        self._named_sources: set[frozenset[Entry]] = set()
        self._partners: dict[Entry, set[Entry]] = defaultdict(set)
        for pair in self._outputs:
            self._partners[pair.candidate.entry].add(pair.reference.entry)

    def pairs(self, *, has_parted: bool) -> Iterator[Pair]:
        """The pairs of the two scripts' results: first by name, then by the outputs they come from.

        With `has_parted`, two generations chose different tokens, and pairing by name is skipped.
        """
        settled: set[Entry] = set()
        for a, b, why in () if has_parted else self._namesakes():
            settled.update((a.entry, b.entry))
            self._named_sources.update([] if a.is_excerpt else [a.sources])
            if not self._layouts.is_compared(a.entry, b.entry):
                yield from self._as_meant(a, b, why)
        yield from self._by_sources(settled)

    @cached_property
    def _layouts(self) -> ResultLayouts:
        return ResultLayouts(self._sides, self._pairs_so_far, self._sampler)

    def _namesakes(self) -> Iterator[tuple[_Result, _Result, str]]:
        """The results that match by name, each two with the evidence.

        Caches are left out, and so are results of different random draws.
        """
        named = []
        for side in self._sides:
            caches = {entry.checksum for entry in side.trace if entry.cached}
            named.append([e for e in side.trace if e.outlet and e.checksum not in caches])
        for ref, cand, why in namesakes(*named, runs_alike=have_like_runs(*self._sides)):
            a, b = map(self._result, self._sides, (ref, cand))
            if _draw_alike(a, b):
                yield a, b, why

    def _as_meant(self, a: _Result, b: _Result, why: str) -> Iterator[Pair]:
        """Pairs two results of one name, even if their shapes differ.

        They are paired in parts if that is closer, keeps the rows' order and covers every reference
        row.
        """
        outputs = self._outputs_behind(a.sources)
        real = next((real_in(pair.keep) for pair in outputs), None) if len(a.sources) == 1 else None
        ref, cand = self._layouts.views(a.entry, b.entry, real)
        found = [Pair(ref, cand, why, spread_mask(real, ref.shape))]
        parts = list(_like_their_sources((a.entry, b.entry), outputs, why))
        is_in_order = all(part.kind is PairKind.PLAIN and part.is_measurable for part in parts)
        if parts and is_in_order and _has_all_rows(parts) and self._distance(found) > _EQUAL:
            found = min(found, parts, key=self._distance)
        return (pair.replace(kind=PairKind.NAMESAKES) for pair in found)

    def _by_sources(self, settled: Set[Entry]) -> Iterator[Pair]:
        ref, cand = (self._last_results(side, settled) for side in self._sides)
        found = list(self._counterparts(ref, cand))
        taken = {result for a, b, _ in found for result in (a, b)}
        for a, b, why in found:
            basis = self._outputs_behind(a.sources)
            yield from (
                x.replace(basis=basis) for x in self._pairs(a.entry, b.entry, a.sources, why)
            )
        yield from _other_lengths(*([r for r in side if r not in taken] for side in (ref, cand)))
        for side, (own, others) in enumerate(((ref, cand), (cand, ref))):
            yield from self._with_outputs(side, [r for r in own if r not in taken], others)

    def chosen_tokens(self, mismatch: TokenMismatch) -> Pair | None:
        """The tensors that hold two different choices, if the same draws went into both."""
        if mismatch.tokens is None:
            return None
        a, b = map(self._result, self._sides, (view.entry for view in mismatch.tokens))
        if a.sources and b.sources:
            return (
                Pair(*mismatch.tokens, _CHOSEN_TOKENS, kind=PairKind.CHOSEN_TOKENS)
                if _draw_alike(a, b)
                else None
            )
        ref, cand = (self._choices(side, mismatch) for side in (0, 1))
        for x, y in product(ref[-1:], cand[-1:]):
            if _draw_alike(x, y) and x.entry.size == y.entry.size and not self._are_equal(x, y):
                views = (View(z.entry).then(Reshape((z.entry.size,))) for z in (x, y))
                return Pair(next(views), next(views), _CHOSEN_TOKENS, kind=PairKind.CHOSEN_TOKENS)
        return None

    def _choices(self, side: int, mismatch: TokenMismatch) -> list[_Result]:
        """The tensors made from a mismatch's scores that may hold the token which one side chose.

        They must be searched for, since a token fed back as a Python number has no recorded origin.
        """
        assert mismatch.tokens is not None
        fed, token = mismatch.tokens[side].entry, mismatch.tokens[side].read().item()
        chosen = filter(_may_pair_by_sources, self._sides[side].trace)
        alike = (e for e in chosen if e.size == fed.shape[0] and token in e.read())
        results = (self._result(self._sides[side], entry) for entry in (fed, *alike))
        return [r for r in results if mismatch.scores in r.sources and r.entry.size == fed.shape[0]]

    def _counterparts(
        self, ref: Sequence[_Result], cand: Sequence[_Result]
    ) -> Iterator[tuple[_Result, _Result, str]]:
        rivals = grouped(cand, _form)
        groups = [(own, rivals.get(form, [])) for form, own in grouped(ref, _form).items()]
        taken: set[_Result] = set()
        tests = (("the same values", self._are_equal), ("the same name", _are_namesakes))
        for (why, holds), (own, others) in product(tests, groups):
            for a, b in product(own, others):
                if taken.isdisjoint((a, b)) and _draw_alike(a, b) and holds(a, b):
                    taken.update((a, b))
                    yield a, b, f"results with {why}"
        # Beside a result that both scripts make, whatever else they leave is their own affair.
        settled = self._named_sources | {x.sources for x in taken if not x.is_excerpt}
        for group in groups:
            own, others = ([r for r in side if not r.is_unwatched] or side for side in group)
            if len(own) == len(others) == 1 and own[0].sources not in settled:
                a, b = own[0], others[0]
                if not (a in taken or (a.is_excerpt and b.is_excerpt)) and _draw_alike(a, b):
                    yield a, b, "each side's only such result"

    def _with_outputs(
        self, side: int, lone: Sequence[_Result], others: Sequence[_Result]
    ) -> Iterator[Pair]:
        """One side's model may do what the other side's script does."""
        busy, other = {result.sources for result in others if not result.is_excerpt}, 1 - side
        for result, *rivals in grouped((r for r in lone if not r.is_excerpt), _form).values():
            only_collects = all(x.name in (*MOVES, "stack", "concatenate") for x in result.recipe)
            if rivals or only_collects or result.sources in busy or _draws(result):
                continue
            runs = {pair.entries[other].call for pair in self._outputs_behind(result.sources)}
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

    def _is_by_place_alone(self, pair: Pair) -> bool:
        """Whether two models' outputs were paired though their names and values are unrelated."""
        ref, cand = pair.entries
        if ref.stage is not Stage.LOGITS or ref.slot == cand.slot or not pair.is_measurable:
            return False
        are_named = ref.slot.isidentifier() and cand.slot.isidentifier()
        return are_named and self._sampler.distance(*pair.views) > UNRELATED

    def _outputs_behind(self, sources: frozenset[Entry]) -> tuple[Pair, ...]:
        return tuple(pair for pair in self._outputs if pair.reference.entry in sources)

    def _are_equal(self, a: _Result, b: _Result) -> bool:
        return self._sampler.nearest(View(a.entry), View(b.entry)) <= _EQUAL

    def _pairs(self, ref: Entry, cand: Entry, sources: frozenset[Entry], why: str) -> list[Pair]:
        """Pairs two results whole or, if closer, in the row order of their source outputs.

        Empty for symmetric matrices whose rows moved, since their columns have moved too.
        """
        whole = self._pair(ref, cand, sources, why)
        outputs = self._outputs_behind(sources)
        parts = list(_like_their_sources((ref, cand), outputs, why))
        if all(part.reference.layout == part.candidate.layout for part in parts):
            return [whole]
        if not all(part.is_measurable for part in parts) or self._distance([whole]) <= _EQUAL:
            return [whole]
        if ref.shape[:1] == ref.shape[1:] and _is_symmetric(ref) and _is_symmetric(cand):
            return []  # Each row's likeness to each other has moved along both axes.
        return min([whole], parts, key=self._distance)

    def _distance(self, pairs: Sequence[Pair]) -> float:
        measurable = (pair for pair in pairs if pair.is_measurable)
        gaps = [
            self._sampler.distance(p.reference, p.candidate, real_in(p.keep)) for p in measurable
        ]
        return fmean(gaps) if gaps else 2.0

    def _pair(self, ref: Entry, cand: Entry, sources: frozenset[Entry], why: str) -> Pair:
        masks = (real_in(pair.keep) for pair in self._outputs_behind(sources))
        real = next(masks, None) if len(sources) == 1 else None
        fits = self._sampler.fits(View(ref), View(cand), real)
        best = min(fits, key=lambda fit: fit.distance).candidate if fits else View(cand)
        return Pair(View(ref), best, why, spread_mask(real, ref.shape))

    def _last_results(self, side: Side, settled: Set[Entry]) -> list[_Result]:
        """Those that nothing more is made of. Of several with the same bits, one with a name."""
        entries = sorted(filter(_may_pair_by_sources, side.trace), key=lambda e: not e.slot)
        every = [self._result(side, entry) for entry in entries]
        later = [result for result in every if result.entry.size > 1 or not result.is_excerpt]
        used = {x.id for result in later if not result.is_copy for x in result.recipe[:-1]}
        hidden = (result.entry for result in every if result.is_unwatched)
        read = {name for entry in hidden for name in entry.computed_from if name != entry.slot}
        bits = {entry.checksum for entry in (*settled, *side.model_outputs)}
        # A trace of 0.2.0 names only its last results.
        others = (e for own in self._sides for e in filter(_may_pair_by_sources, own.trace))
        last = {entry.slot for entry in others if entry.slot and not entry.outlet}

        def is_last(result: _Result) -> bool:
            entry = result.entry
            is_leftover = result.is_unwatched and entry.outlet is Outlet.LOOP
            is_used = entry.slot in read or entry.made_by in used
            return not entry.outlet or entry.slot in last or not (is_leftover or is_used)

        results = (r for r in every if is_last(r) and r.entry.checksum not in bits)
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


def _may_pair_by_sources(entry: Entry) -> bool:
    is_sure = entry.descends is Descends.SURELY and not (is_printed(entry) or entry.resolution)
    return entry.role is Role.RESULT and bool(entry.size) and is_sure


def _has_all_rows(parts: Sequence[Pair]) -> bool:
    """Whether each of the reference's rows is in one of the parts."""
    return sum(part.reference.shape[0] for part in parts) >= parts[0].reference.entry.shape[0]


def _is_symmetric(entry: Entry) -> bool:
    values = as_plain_floats(entry.read()) if not View(entry).is_sampled else np.eye(1)
    return values.shape == values.T.shape and np.allclose(values, values.T, 0.02, 1e-5)


def _form(result: _Result) -> object:
    return result.form


def _are_namesakes(a: _Result, b: _Result) -> bool:
    return bool(a.names & b.names)


def _draws(result: _Result) -> list[object]:
    """What tells each draw apart: the generator's state or, for plain noise, its values."""

    def values(draw: Operation) -> bytes:
        return b"" if draw.operands or draw.sample is None else draw.sample.tobytes()

    return [x.scalars[DRAW] or values(x) for x in result.recipe if DRAW in x.scalars]


def _draw_alike(a: _Result, b: _Result) -> bool:
    """Whether two results come from the same random draws, or both from none.

    One side may have earlier draws too, as when it keeps all its tokens in one tensor.
    """
    few, many = sorted((_draws(a), _draws(b)), key=len)
    return few == many[-len(few) :] and all(few)


def _other_lengths(ref: Sequence[_Result], cand: Sequence[_Result]) -> Iterator[Pair]:
    """Generated tokens, of which one side delivers more. A prompt before them is no matter."""
    a, b = (
        [r for r in side if len(r.sources) > 1 and dtype_named(r.entry.dtype).kind == "integer"]
        for side in (ref, cand)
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


def _like_their_sources(
    results: tuple[Entry, Entry], outputs: Sequence[Pair], evidence: str
) -> Iterator[Pair]:
    """The parts of two results, paired as the outputs behind them are in rows and places.

    Nothing, unless each result has a row for each row of its side's outputs.
    """
    offsets = []
    for side, result in enumerate(results):
        sources = sorted({pair.entries[side] for pair in outputs}, key=lambda entry: entry.id)
        ends = list(
            accumulate((entry.shape[0] if entry.shape else 0 for entry in sources), initial=0)
        )
        if not result.shape or result.shape[0] != ends[-1] or not all(e.shape for e in sources):
            return
        offsets.append(dict(zip(sources, ends, strict=False)))
    has_places = all(
        len(result.shape) > 1 and {entry.shape[1:2] for entry in own} == {result.shape[1:2]}
        for result, own in zip(results, offsets, strict=True)
    )
    is_one_variable = results[0].slot and results[0].slot == results[1].slot
    for pair in outputs:
        ref, cand = (
            _part(result, source, own[source.entry], has_places=has_places)
            for result, source, own in zip(
                results, (pair.reference, pair.candidate), offsets, strict=True
            )
        )
        real = real_in(pair.keep) if has_places else None
        is_moved = is_one_variable and ref.layout[:1] != cand.layout[:1]
        part = Pair(ref, cand, evidence, spread_mask(real, ref.shape))
        yield (
            part.replace(evidence=_OTHER_ORDER, kind=PairKind.OTHER_ROW_ORDER) if is_moved else part
        )


def _part(result: Entry, source: View, offset: int, *, has_places: bool) -> View:
    slices = {step.axis: step for step in reversed(source.layout) if isinstance(step, Slice)}
    rows = slices.get(0, Slice(0, 0, source.entry.shape[0]))
    part = View(result).then(Slice(0, offset + rows.start, offset + rows.stop))
    return part.then(slices[1]) if has_places and 1 in slices else part

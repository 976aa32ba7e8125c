"""Pairs what belongs to no call or weight: losses, step counters, and tensors named by hand."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np

from tracediff.align.hand_rules import HandRules
from tracediff.align.layouts.conventions import Conventions
from tracediff.align.model import Pair, PairKind
from tracediff.align.names import Prefixes, words
from tracediff.align.padding import NamedPadding, spread_mask
from tracediff.align.sampling import UNRELATED, Fit, Sampler
from tracediff.config.settings import Config
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.in_memory import holding
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import Stage

_WEIGHT_STAGES = (Stage.PARAMETERS, Stage.GRADIENTS, Stage.OPTIMIZER, Stage.UPDATES)
_TOTALS: Mapping[str, Callable[[list[float]], float]] = {"sum": math.fsum, "mean": fmean}


def pair_by_hand(
    ref: Iterable[Entry], cand: Iterable[Entry], rules: HandRules
) -> Iterator[tuple[View, View, str, bool]]:
    """The views that a rule pairs by full name, its pattern, and whether it gave a layout."""
    by_name = (grouped(entries, lambda entry: entry.name) for entries in (ref, cand))
    for pattern, references, candidates, said in rules.matches(*by_name):
        for a, b in _same_moments(references, candidates):
            yield *rules.views(said, a, b), f"rule for {pattern}", said.gives_layout


class NamedPairer:
    """Pairs tensors by name, and chooses their layouts.

    A name is the only evidence, so shapes must agree more strictly than for a call's tensors.
    """

    def __init__(self, sampler: Sampler, everything: Sequence[Entry], config: Config) -> None:
        self._sampler = sampler
        self._keeps_key = config.keeps_key
        self._padding = NamedPadding(everything, config.mask).real_positions

    def namesakes(
        self, ref: Sequence[Entry], cand: Sequence[Entry], prefixes: Callable[[], Prefixes]
    ) -> Iterator[tuple[View, View, str, bool]]:
        candidates = grouped(cand, lambda entry: entry.name)
        references = grouped(ref, lambda entry: entry.name)
        by_words = grouped(candidates.keys() - references.keys(), words)
        for name, entries in references.items():
            may_be_respelt = by_words and name not in candidates
            translations = prefixes().translations(name) if may_be_respelt else ()
            spellings = [spelling for own in translations for spelling in by_words.get(own, ())]
            is_respelt = len(spellings) == 1 and not self._keeps_key(entries[0])
            other = spellings[0] if is_respelt else name
            for a, b in _same_moments(entries, candidates.pop(other, [])):
                # Recorded tensors of two stages can share a name, and calls are paired elsewhere.
                if Role.NAMED in (a.role, b.role) or (a.role is b.role and a.call is None):
                    yield View(a), View(b), "same name", False

    def settle(self, found: Sequence[tuple[View, View, str, bool]]) -> Iterator[Pair]:
        conventions = Conventions()
        options = [[] if fixed else self._fits(a, b) for a, b, _, fixed in found]
        for fits in options:
            conventions.observe(fits)
        for (a, b, evidence, _), fits in zip(found, options, strict=True):
            candidate = conventions.choose(fits).candidate if fits else b
            yield Pair(a, candidate, evidence, spread_mask(self._padding(a.entry), a.shape))

    def _fits(self, a: View, b: View) -> list[Fit]:
        if a.entry.absent or b.entry.absent:
            return []
        fits = partial(self._sampler.fits, a, b, self._padding(a.entry))
        is_recorded = Role.NAMED not in (a.entry.role, b.entry.role)
        if is_recorded or (a.entry.stage in (Stage.LOSS, Stage.OPTIMIZER) and a.size == 1):
            return fits()
        if a.entry.stage in _WEIGHT_STAGES:
            return [fit for fit in fits() if fit.order or a.shape == b.shape]
        # Only a pure transposition, as from NCHW to NHWC, and only where the values bear it out.
        if a.shape == b.shape or len(a.shape) <= 2 or sorted(a.shape) != sorted(b.shape):
            return []
        return [fit for fit in fits() if fit.order and fit.distance < UNRELATED]


def _same_moments(ref: Sequence[Entry], cand: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    """Pair entries of one name: step with step, stage with stage where possible, and in order."""
    if len(ref) == len(cand) == 1:  # The usual case, which needs no sorting out.
        if (ref[0].rank, ref[0].step) == (cand[0].rank, cand[0].step):
            yield ref[0], cand[0]
        return
    others = grouped(cand, lambda entry: (entry.rank, entry.step))
    for moment, entries in grouped(ref, lambda entry: (entry.rank, entry.step)).items():
        # By role, since a model may return the loss that is then differentiated.
        rivals = grouped(others.get(moment, []), lambda entry: (entry.stage, entry.role))
        kinds = grouped(entries, lambda entry: (entry.stage, entry.role))
        matched = [(kinds.pop(kind), rivals.pop(kind)) for kind in list(kinds) if kind in rivals]
        if kinds and len(rivals) == 1:
            matched.append((next(iter(kinds.values())), next(iter(rivals.values()))))
        for a, b in matched:
            # Each loss of a batch split in two is not the loss of the whole batch.
            is_loss = a[0].stage is Stage.LOSS and a[0].role is not Role.NAMED
            if len(a) == len(b) or not is_loss:
                yield from zip(a, b, strict=False)


def step_losses(reference: Trace, candidate: Trace) -> Iterator[tuple[Pair, list[Entry]]]:
    """Each step's sum or mean, with the losses that went into it.

    The first such step shows which of the two each side means.
    """
    ref, cand = (
        grouped((e for e in trace if e.role is Role.LOSS and e.size == 1), lambda e: e.step)
        for trace in (reference, candidate)
    )
    steps = [(a, cand[step]) for step, a in ref.items() if len(cand.get(step, a)) != len(a)]
    if not steps:
        return
    ways = min(product(_TOTALS, repeat=2), key=lambda ways: _gap(*map(_total, steps[0], ways)))
    for a, b in steps:
        totals = _as_one(a, ways[0]), _as_one(b, ways[1])
        yield Pair(*totals, "the step's losses together", kind=PairKind.LOSS_TOTALS), [*a, *b]


def _gap(a: float, b: float) -> float:
    gap = abs(a - b) / max(abs(a), abs(b)) if a != b else 0.0
    return gap if math.isfinite(gap) else math.inf


def _total(losses: Sequence[Entry], way: str) -> float:
    values = [float(entry.read().real.item()) for entry in losses]
    return _TOTALS[way](values) if all(map(math.isfinite, values)) else sum(values)


def _as_one(losses: Sequence[Entry], way: str) -> View:
    total = np.array(_total(losses, way)).astype(losses[-1].read().dtype)
    return View(holding(losses[-1].replace(occurrence=0), total))

"""Matches the runs of one model: by content where that fits, and what is left by order."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np

from tracediff.align.model import Shortfall
from tracediff.align.runs.generation import match_generations
from tracediff.align.runs.histories import Histories
from tracediff.align.runs.model import ModelRun, Row, RowLink, RunMatches
from tracediff.align.runs.rows import RowMatches, match_by_value, match_documents
from tracediff.align.sampling import Sampler
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.text import counted
from tracediff.trace.dtypes import dtype_named

_COPIED, _COMPUTED = 1e-4, 0.02
"""How far apart the same input may be: if both sides read it, and if each worked it out."""
SAME_CONTEXT = 0.05
_MOST_CONTEXTS = 64


def match_runs(
    ref: Sequence[ModelRun], cand: Sequence[ModelRun], sampler: Sampler, *, has_loss: bool
) -> RunMatches:
    runs = [*ref, *cand]
    in_order = RunMatches(whole_runs=list(zip(ref, cand, strict=False)))
    are_as_many = len(ref) == len(cand)
    if are_as_many and all(_is_same_input(a, b, sampler) for a, b in in_order.whole_runs):
        in_order.is_generation = len(ref) > 1 and Histories(ref).is_generation
        return in_order
    known = cache(partial(contexts, runs, sampler))
    are_tokens = all(run.tokens is not None for run in runs)
    has_cache = any(entry.cached for run in runs for entry in run.inputs)

    def rows_of(a: Sequence[ModelRun], b: Sequence[ModelRun]) -> RowMatches:
        if not all(run.is_batch for run in runs):
            return RowMatches([], [r for x in a for r in x.rows], [r for x in b for r in x.rows])
        if are_tokens:
            return match_documents(a, b, known(), has_loss=has_loss)
        # In a loop each input is near the last, so only a copy outweighs the order of the runs.
        eps = max(dtype_named(run.given.dtype).eps for run in runs if run.given)
        return match_by_value(
            a, b, known(), sampler, max(_COPIED, eps) if are_as_many else _COMPUTED
        )

    found = rows_of(ref, cand)
    generation = match_generations(ref, cand, known()) if are_tokens else None
    if found.links and not found.lone and not (generation and (has_cache or _is_clean(generation))):
        return RunMatches(found.links)
    if generation:
        return generation
    trains = all(side[0].side.trained_runs for side in (ref, cand))
    is_alike = all(a.is_evaluation == b.is_evaluation for a, b in in_order.whole_runs)
    if are_as_many and (is_alike or not trains):
        return in_order
    if not trains:
        return _with_the_rest(found, ref, cand, may_differ=False)
    # Either side may evaluate when it likes, but each must train on the same data.
    matches = RunMatches()
    for may_differ in (False, True):
        a, b = ([run for run in side if run.is_evaluation == may_differ] for side in (ref, cand))
        if a and b:
            own = _with_the_rest(rows_of(a, b), a, b, may_differ=may_differ)
            matches.links += own.links
            matches.whole_runs += own.whole_runs
            matches.shortfalls += own.shortfalls
    return matches


def _is_clean(generation: RunMatches) -> bool:
    """Whether two generations matched with equal tokens throughout, and nothing missing.

    If not, separate texts that begin alike may have been mistaken for one generation.
    """
    tokens = ((link, link.places or range(0)) for link in generation.links)
    return not (generation.token_mismatches or generation.shortfalls) and all(
        np.array_equal(link.ref.tokens[places], link.cand.tokens[np.add(places, link.shift)])
        for link, places in tokens
    )


def _is_same_input(ref: ModelRun, cand: ModelRun, sampler: Sampler) -> bool:
    if ref.context and cand.context:
        gap = sampler.nearest(View(ref.context), View(cand.context))
        if SAME_CONTEXT < gap < math.inf:
            return False
    if ref.tokens is not None and cand.tokens is not None:
        return np.array_equal(ref.tokens, cand.tokens)
    if not (ref.given and cand.given and ref.is_batch and cand.is_batch):
        return True  # Nothing better than their order is known.
    views = View(ref.given), View(cand.given)
    return sampler.nearest(*views) <= max(_COPIED, *(view.dtype.eps for view in views))


def _with_the_rest(
    found: RowMatches, ref: Sequence[ModelRun], cand: Sequence[ModelRun], *, may_differ: bool
) -> RunMatches:
    """The matches, and the rest by order: if both sides have rows left, their data differ."""
    matches, lone, spare = RunMatches(list(found.links)), found.lone, found.spare
    if not (found.links or may_differ) and len(ref) == len(cand):
        return RunMatches(whole_runs=list(zip(ref, cand, strict=True)))
    if found.links and len(spare) > len(lone):  # Those before any partner are a warm-up.
        first = min(link.cand.run.call.id for link in found.links)
        spare = [row for row in spare if row.run.call.id >= first]
    if lone and len(lone) == len(spare) and not may_differ:
        rows = {link.ref for link in found.links}
        matches.links += (RowLink(a, b) for a, b in zip(lone, spare, strict=True) if a not in rows)
        if rows.isdisjoint(lone):
            return matches
    a, b = (
        grouped(_unlinked(runs, rows, found), lambda run: may_differ and run.shape)
        for runs, rows in ((ref, lone), (cand, spare))
    )
    matches.whole_runs = [pair for key in a for pair in zip(a[key], b.get(key, ()), strict=False)]
    paired = {run for run, _ in matches.whole_runs}
    rest = [row for row in lone if row.run not in paired]
    runs = [run for run in a.get(False, ()) if run not in paired]
    if (runs or rest) and not may_differ:
        call = (runs or [rest[0].run])[0].call
        lacking = counted(len(runs), "call") if runs else counted(len(rest), "row")
        matches.shortfalls.append(Shortfall(call, f"{lacking} of {call.root}"))
    return matches


def _unlinked(runs: Sequence[ModelRun], lone: Sequence[Row], found: RowMatches) -> list[ModelRun]:
    linked = {row.run for link in found.links for row in (link.ref, link.cand)}
    wanting = {row.run for row in lone}
    return [run for run in runs if run not in linked and (run in wanting or not run.rows)]


def contexts(runs: Sequence[ModelRun], sampler: Sampler) -> Mapping[Row, int]:
    """A number for each row, which it shares with those whose context is the same."""
    known: list[View] = []
    found = {}
    for run in runs:
        if run.context is None:
            return {}
        for row in run.rows:
            own = row.of(run.context)
            alike = (
                n for n, view in enumerate(known) if sampler.nearest(view, own) <= SAME_CONTEXT
            )
            found[row] = next(alike, len(known))
            known += [own] * (found[row] == len(known))
            if len(known) > _MOST_CONTEXTS:
                return {}
    return found

"""Pairs the runs of one model: by content where that fits, and what is left by order."""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from tracediff.align.model import Shortfall
from tracediff.align.sampling import Sampler
from tracediff.align.twins.contexts import SAME_CONTEXT, contexts
from tracediff.align.twins.generation import generation_twins
from tracediff.align.twins.histories import Histories
from tracediff.align.twins.rows import RowTwins, document_twins, value_twins
from tracediff.align.twins.runs import Row, RowLink, Run, Twins
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.text import counted
from tracediff.trace.dtypes import dtype_named

_COPIED, _COMPUTED = 1e-4, 0.02
"""How far apart the same input may be: if both sides read it, and if each worked it out."""


def twins_of(
    ours: Sequence[Run], theirs: Sequence[Run], sampler: Sampler, *, has_loss: bool
) -> Twins:
    runs = [*ours, *theirs]
    in_order = Twins(whole_runs=list(zip(ours, theirs, strict=False)))
    are_as_many = len(ours) == len(theirs)
    if are_as_many and all(_is_same_input(a, b, sampler) for a, b in in_order.whole_runs):
        in_order.is_generation = len(ours) > 1 and Histories(ours).is_generation
        return in_order
    known = cache(partial(contexts, runs, sampler))
    are_tokens = all(run.tokens is not None for run in runs)
    has_cache = any(entry.cached for run in runs for entry in run.inputs)

    def rows_of(a: Sequence[Run], b: Sequence[Run]) -> RowTwins:
        if not all(run.is_batch for run in runs):
            return RowTwins([], [r for x in a for r in x.rows], [r for x in b for r in x.rows])
        if are_tokens:
            return document_twins(a, b, known(), has_loss=has_loss)
        # In a loop each input is near the last, so only a copy outweighs the order of the runs.
        eps = max(dtype_named(run.given.dtype).eps for run in runs if run.given)
        return value_twins(a, b, known(), sampler, max(_COPIED, eps) if are_as_many else _COMPUTED)

    found = rows_of(ours, theirs)
    generation = generation_twins(ours, theirs, known()) if are_tokens else None
    if found.links and not found.lone and not (generation and (has_cache or _is_clean(generation))):
        return Twins(found.links)
    if generation:
        return generation
    trains = all(side[0].side.trained_runs for side in (ours, theirs))
    is_alike = all(a.is_evaluation == b.is_evaluation for a, b in in_order.whole_runs)
    if are_as_many and (is_alike or not trains):
        return in_order
    if not trains:
        return _with_the_rest(found, ours, theirs, may_differ=False)
    # Either side may evaluate when it likes, but each must train on the same data.
    twins = Twins()
    for may_differ in (False, True):
        a, b = ([run for run in side if run.is_evaluation == may_differ] for side in (ours, theirs))
        if a and b:
            own = _with_the_rest(rows_of(a, b), a, b, may_differ=may_differ)
            twins.links += own.links
            twins.whole_runs += own.whole_runs
            twins.shortfalls += own.shortfalls
    return twins


def _is_clean(generation: Twins) -> bool:
    """Or else separate texts, one of which begins like another, may have been taken for one."""
    tokens = ((link, link.places or range(0)) for link in generation.links)
    return not (generation.partings or generation.shortfalls) and all(
        np.array_equal(link.ours.tokens[places], link.theirs.tokens[np.add(places, link.shift)])
        for link, places in tokens
    )


def _is_same_input(ours: Run, theirs: Run, sampler: Sampler) -> bool:
    if ours.context and theirs.context:
        gap = sampler.nearest(View(ours.context), View(theirs.context))
        if SAME_CONTEXT < gap < math.inf:
            return False
    if ours.tokens is not None and theirs.tokens is not None:
        return np.array_equal(ours.tokens, theirs.tokens)
    if not (ours.given and theirs.given and ours.is_batch and theirs.is_batch):
        return True  # Nothing better than their order is known.
    views = View(ours.given), View(theirs.given)
    return sampler.nearest(*views) <= max(_COPIED, *(view.dtype.eps for view in views))


def _with_the_rest(
    found: RowTwins, ours: Sequence[Run], theirs: Sequence[Run], *, may_differ: bool
) -> Twins:
    """Where both sides have rows with no twin, their data differ, which pairing them will show."""
    twins, lone, spare = Twins(list(found.links)), found.lone, found.spare
    if not (found.links or may_differ) and len(ours) == len(theirs):
        return Twins(whole_runs=list(zip(ours, theirs, strict=True)))
    if found.links and len(spare) > len(lone):  # Those before any twin are a warm-up.
        first = min(link.theirs.run.call.id for link in found.links)
        spare = [row for row in spare if row.run.call.id >= first]
    if lone and len(lone) == len(spare) and not may_differ:
        rows = {link.ours for link in found.links}
        twins.links += (RowLink(a, b) for a, b in zip(lone, spare, strict=True) if a not in rows)
        if rows.isdisjoint(lone):
            return twins
    a, b = (
        grouped(_unlinked(runs, rows, found), lambda run: may_differ and run.shape)
        for runs, rows in ((ours, lone), (theirs, spare))
    )
    twins.whole_runs = [pair for key in a for pair in zip(a[key], b.get(key, ()), strict=False)]
    paired = {run for run, _ in twins.whole_runs}
    rest = [row for row in lone if row.run not in paired]
    runs = [run for run in a.get(False, ()) if run not in paired]
    if (runs or rest) and not may_differ:
        call = (runs or [rest[0].run])[0].call
        lacking = counted(len(runs), "call") if runs else counted(len(rest), "row")
        twins.shortfalls.append(Shortfall(call, f"{lacking} of {call.root}"))
    return twins


def _unlinked(runs: Sequence[Run], lone: Sequence[Row], found: RowTwins) -> list[Run]:
    linked = {row.run for link in found.links for row in (link.ours, link.theirs)}
    wanting = {row.run for row in lone}
    return [run for run in runs if run not in linked and (run in wanting or not run.rows)]

"""Which ranks a fault lies on, and the causes that only a sharded run can have."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tracediff.align.model import Pair
from tracediff.align.ranks.values import blocks_of, region_of, whole_of, with_values_of
from tracediff.align.ranks.whole import Shard, Whole
from tracediff.explain.context import Cause, FaultContext, elements_of, relative_error, values_of
from tracediff.explain.detectors.arithmetic import ONLY_ROUNDING, figure, fitted_factor
from tracediff.explain.wording import check_text
from tracediff.judge.model import Quantity
from tracediff.measure.engine import measure
from tracediff.measure.gathering import reshaped
from tracediff.measure.layouts import arrange
from tracediff.measure.measurement import Measurement
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.stages import Stage

_CLEARLY_WORSE = 4
_FAR_WORSE = 100
"""How much worse a rank must be than the best, if even that one is beyond rounding."""


def ranks_at_fault(context: FaultContext) -> tuple[int, ...]:
    """Empty unless other ranks are in the clear. The candidate's, if its tensor has ranks."""
    pair = context.ruling.pair
    is_reference = blocks_of(pair.candidate.entry) is None or _blames_reference(context)
    pair = Pair(pair.candidate, pair.reference, "", pair.keep) if is_reference else pair
    if (whole := blocks_of(pair.candidate.entry)) is None or not pair.is_measurable:
        return ()
    if pair.is_sampled:  # A projection mixes the ranks' parts.
        return tuple(sorted(_minority(whole)))
    errors = dict(_errors_by_term(pair, whole)) or dict(_errors_by_rank(pair, whole))
    least = min(errors.values(), default=0.0)
    margin = _CLEARLY_WORSE if least <= context.allowed else _FAR_WORSE
    worse = [rank for rank, error in errors.items() if error > margin * least]
    return tuple(sorted(worse or _minority(whole) or _scaled_term(context, pair, whole)))


def missing_reduction(context: FaultContext) -> Cause | None:
    pair = context.ruling.pair
    for side, view in (("candidate", pair.candidate), ("reference", pair.reference)):
        if (whole := whole_of(view.entry)) is None or not whole.is_disputed:
            continue
        terms = tuple(Shard(b.positions, tuple(v)) for b in whole.blocks for v in b.versions)
        summed = _as_whole(view, replace(whole, blocks=terms))
        values = elements_of(pair.replace(**{side: summed}))
        right, total = values if side == "candidate" else values[::-1]
        count = len(terms) // len(whole.blocks)
        for word, divisor in (("sum", 1), ("mean", count)):
            if relative_error(right, total / divisor) <= min(context.allowed, 0.3 * context.error):
                evidence = (
                    f"the {word} of the {side}'s {count} replicas is right, and none alone is"
                )
                return Cause("all_reduce", "a missing all-reduce", evidence)
    return None


def summed_for_averaged(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    if context.entry.stage is not Stage.GRADIENTS or not (ref.any() and cand.any()):
        return None
    if any(check.quantity is Quantity.REPLICAS for check in context.ruling.checks):
        return None
    factor = float(fitted_factor(ref, cand))
    for count in _group_sizes(context):
        for exact, text in (
            (count, f"gradients are summed over {count} ranks, where they should be averaged"),
            (1 / count, f"gradients are divided by the {count} ranks once too often"),
        ):
            if context.is_explained_by(exact * ref):
                evidence = f"candidate = {figure(factor)} x reference; {ONLY_ROUNDING}"
                return Cause("reduction", text, evidence)
    return None


def bias_on_every_rank(context: FaultContext) -> Cause | None:
    ref = context.values[0]
    for name, bias in _biases(context) if ref.ndim else ():
        for count in _group_sizes(context) if bias.shape == ref.shape[-1:] else ():
            if context.is_explained_by(ref + (count - 1) * bias * (ref != 0)):
                text = f"a bias is added on each of {count} ranks, before their results are summed"
                evidence = f"candidate = reference + {count - 1} x {name}; {ONLY_ROUNDING}"
                return Cause("offset", text, evidence)
    return None


def disagreeing_replicas(context: FaultContext) -> Cause | None:
    for check in (check for check in context.ruling.checks if check.quantity is Quantity.REPLICAS):
        text = "ranks that should hold the same values do not"
        if context.entry.stage is Stage.PARAMETERS:
            text += " (another seed, or no broadcast)"
        return Cause("replicas", text, check_text(check))
    return None


def _blames_reference(context: FaultContext) -> bool:
    ref, cand = (whole_of(entry) for entry in context.ruling.pair.entries)
    return bool(ref and ref.is_disputed and not (cand and cand.is_disputed))


def _errors_by_term(pair: Pair, whole: Whole) -> Iterator[tuple[int, float]]:
    """Where the other side is a sum of the same terms."""
    other = whole_of(pair.reference.entry)
    if whole.is_sum and other and len(other.blocks) == len(whole.blocks):
        for a, b in zip(other.blocks, whole.blocks, strict=True):
            if a.entry.shape == b.entry.shape:
                error = _error(measure(View(a.entry), View(b.entry)))
                yield from ((entry.rank, error) for entry in b.replicas)


def _error(measured: Measurement) -> float:
    return np.inf if measured.unequal_non_finite else measured.relative_error


def _errors_by_rank(pair: Pair, whole: Whole) -> Iterator[tuple[int, float]]:
    for version in whole.versions():
        view = _as_whole(pair.candidate, version) if whole.is_disputed else pair.candidate
        for block in version.blocks:
            keep = pair.keep
            if block.entry.shape != whole.shape:
                region = reshaped(arrange(region_of(whole, block), view.layout), view.shape)
                keep = region if keep is None else region & keep
            measured = measure(pair.reference, view, keep)
            if (error := _error(measured)) or measured.size:
                yield from ((entry.rank, error) for entry in block.versions[0])


def _minority(whole: Whole) -> list[int]:
    """For replicas that are nearer to each other than any is to the other side."""
    odd = []
    for block in whole.blocks:
        usual = max(block.versions, key=len)
        if 2 * len(usual) > len(block.replicas):
            odd += [entry.rank for entry in block.replicas if entry not in usual]
    return odd


def _scaled_term(context: FaultContext, pair: Pair, whole: Whole) -> list[int]:
    """A sum hides whose error it has, unless the error is a multiple of one rank's term."""
    if not whole.is_sum or whole.size < len(whole.blocks) * 4:
        return []
    ref, cand = values_of(pair)
    for block in whole.blocks:
        alone = _as_whole(pair.candidate, replace(whole, blocks=(block, block)))
        term = values_of(pair.replace(candidate=alone))[1]
        rest = cand - fitted_factor(term, cand - ref) * term
        if relative_error(ref, rest) <= min(context.allowed, 0.1 * context.error):
            return [entry.rank for entry in block.replicas]
    return []


def _as_whole(view: View, whole: Whole) -> View:
    return View(with_values_of(view.entry, whole), view.layout)


def _group_sizes(context: FaultContext) -> list[int]:
    ranks = context.judgement.alignment.candidate.ranks
    return [count for count in range(2, min(ranks, 1 << 16) + 1) if not ranks % count]


def _biases(context: FaultContext) -> Iterator[tuple[str, Array]]:
    """Those inside the blamed module."""
    module = context.divergence.calls[0].path if context.divergence.calls else None
    for ruling in context.judgement.rulings if module is not None and _group_sizes(context) else ():
        entry = ruling.entry
        is_bias = entry.stage is Stage.PARAMETERS and entry.name.endswith("bias")
        is_inside = not module or entry.name.startswith(f"{module}.")
        if is_bias and is_inside and entry.step == context.entry.step and ruling.pair.is_measurable:
            yield entry.name, values_of(ruling.pair)[0]

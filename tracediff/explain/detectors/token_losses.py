"""Recomputes each side's next-token loss from its own logits, to see which tokens it counts."""

from collections.abc import Iterator, Sequence

import numpy as np

from tracediff.align.padding import real_positions
from tracediff.config.settings import MaskRule
from tracediff.explain.context import Cause, FaultContext
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Entry, Role
from tracediff.trace.sketch import sketch_of
from tracediff.trace.stages import Stage

_MOST_LOGITS = 1 << 28
_LEFT_OVER = 0.02
"""The share of the difference that may remain. One number is easily matched by chance."""


def counted_tokens(context: FaultContext) -> Cause | None:
    if context.entry.stage is not Stage.LOSS or context.entry.size != 1:
        return None
    results = [
        ruling.pair.entries
        for ruling in context.judgement.rulings
        if (ruling.entry.stage, ruling.entry.step) == (Stage.LOGITS, context.entry.step)
    ]
    if len(results) != 1 or any(map(sketch_of, results[0])) or not all(map(np.any, context.values)):
        return None
    traces = context.judgement.alignment.reference, context.judgement.alignment.candidate
    given = [
        trace.tensors_of(trace.calls[logits.call], Role.INPUT) if logits.call is not None else ()
        for trace, logits in zip(traces, results[0], strict=True)
    ]
    if not all(map(_scores_tokens, results[0], given)) or len({i[0].shape[0] for i in given}) > 1:
        return None
    longest = max((inputs[0] for inputs in given), key=lambda entry: entry.size).read()
    selections = dict(_selections(given, longest.shape))
    for name, selected in list(selections.items()):
        one_more = selected | np.pad(selected, [(0, 0), (1, 0)])[:, :-1]
        selections[f"{name} and one more after each row's end"] = one_more
    ways = []
    for logits, inputs, loss in zip(results[0], given, context.values, strict=True):
        own = inputs[0].read()
        tokens = np.concatenate([own, longest[:, own.shape[1] :]], axis=1)
        errors = {
            way: abs(value / loss.item() - 1) for way, value in _losses(logits, tokens, selections)
        }
        close = min(context.allowed, _LEFT_OVER * context.error)
        ways.append(next((way for way, error in errors.items() if error <= close), None))
    if None in ways or ways[0] == ways[1]:
        return None
    evidence = (
        f"recomputed from the logits, the reference's is {ways[0]}; the candidate's is {ways[1]}"
    )
    return Cause("reduction", "which tokens the loss counts, or how it weighs them", evidence)


def _scores_tokens(logits: Entry, inputs: Sequence[Entry]) -> bool:
    if not inputs or len(logits.shape) != 3 or not 0 < logits.size <= _MOST_LOGITS:
        return False
    tokens = inputs[0]
    if dtype_named(tokens.dtype).kind != "integer" or tokens.shape != logits.shape[:2]:
        return False
    values = tokens.read()
    return bool(values.min() >= 0 and values.max() < logits.shape[2])


def _selections(
    given: Sequence[Sequence[Entry]], shape: tuple[int, ...]
) -> Iterator[tuple[str, Array]]:
    """The tokens that a loss may take for its targets."""

    def widened(mask: Array) -> Array:
        return np.pad(mask, [(0, 0), (0, shape[1] - mask.shape[1])])

    for inputs in given:
        real = real_positions(inputs[1:], inputs[0].shape, MaskRule())
        if real is not None and real.shape == inputs[0].shape:
            real = widened(real)
            yield "the real tokens", real
        for entry in inputs[1:]:
            if "label" in entry.slot and entry.shape == inputs[0].shape:
                yield "the tokens that have a label", widened(entry.read() >= 0)
    yield "all positions", np.ones(shape, bool)


def _losses(
    logits: Entry, tokens: Array, selections: dict[str, Array]
) -> Iterator[tuple[str, float]]:
    following, own = _cross_entropies(logits, tokens)
    for name, selected in selections.items():
        counted = selected[:, 1 : following.shape[1] + 1]
        if not counted.any(axis=1).all():
            continue
        yield f"the mean over {name}", float(np.mean(following, where=counted))
        yield f"the sum over {name}", np.sum(following, where=counted)
        yield f"the mean of each row's mean over {name}", following.mean(1, where=counted).mean()
        unshifted = float(np.mean(own, where=selected[:, : own.shape[1]]))
        yield f"the mean over {name}, with the targets not shifted", unshifted


def _cross_entropies(logits: Entry, tokens: Array) -> tuple[Array, Array]:
    """At each position, for the token that follows and for its own."""
    following: list[Array] = []
    own: list[Array] = []
    for scores, row in zip(View(logits).elements(), tokens.astype(np.int64), strict=True):
        scores = scores.astype(np.float32)
        scores -= scores.max(1, keepdims=True)
        totals = np.log(np.exp(scores).sum(1, dtype=np.float64))
        for found, targets in ((following, row[1:]), (own, row)):
            positions = np.arange(min(len(scores), len(targets)))
            found.append(totals[positions] - scores[positions, targets[positions]])
    return np.array(following), np.array(own)

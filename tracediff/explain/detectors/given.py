"""Causes that lie in the shapes and weights that the model was given."""

import re
from itertools import combinations

import numpy as np

from tracediff.align.model import UnpairedKind, weight_key
from tracediff.align.side import belongs_to_weight, owner_key
from tracediff.explain.context import Cause, FaultContext, relative_error
from tracediff.explain.unloaded import unloaded_weights
from tracediff.explain.wording import check_text
from tracediff.judge.model import Quantity
from tracediff.judge.noise.allowance import scale_error
from tracediff.measure.values import known_values
from tracediff.measure.view import View
from tracediff.text import counted, listed
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage

_UNRELATED = 0.2
_NOT_LOADED = "different weights: not loaded, or initialised at random"


def unloaded_weight(context: FaultContext) -> Cause | None:
    if context.entry.stage is not Stage.PARAMETERS:
        return None
    if context.ruling not in (unloaded := unloaded_weights(context.judgement)):
        return None
    evidence = f"the candidate still has the initial values of {counted(len(unloaded), 'weight')}"
    return Cause("weights", _NOT_LOADED, evidence)


def wrong_shape(context: FaultContext) -> Cause | None:
    if context.ruling.check.quantity is not Quantity.SHAPE:
        return None
    return Cause("shape", "the shapes differ", check_text(context.ruling.check))


def swapped_weight(context: FaultContext) -> Cause | None:
    ref, cand = context.ruling.pair.entries
    if ref.stage is not Stage.PARAMETERS or np.ptp(context.values[1]) == 0:
        return None
    for other in context.judgement.alignment.reference:
        is_rival = other.stage is Stage.PARAMETERS and other.path != ref.path
        if is_rival and other.shape == ref.shape == context.values[1].shape and not other.absent:
            start = View(other).elements().reshape(-1)[:256].real.astype(np.float64)
            if relative_error(start, context.values[1].reshape(-1)[:256]) <= context.allowed:
                evidence = f"the candidate's {cand.name} is the reference's {other.name}"
                return Cause("weights", "a weight loaded into the wrong place", evidence)
    return None


def crossed_weights(context: FaultContext) -> Cause | None:
    """Two weights pair by their values, and each has a name that fits the other's partner."""
    if context.divergence.calls is None:
        return None
    module = context.divergence.calls[0].path
    inside = [
        pair.entries
        for pair in context.judgement.alignment.weights
        if owner_key(owner_key(weight_key(pair.reference.entry)))[1] == module
    ]
    for (a, x), (b, y) in combinations(inside, 2):
        only_a, only_b = _words(a) - _words(b), _words(b) - _words(a)
        only_x, only_y = _words(x) - _words(y), _words(y) - _words(x)
        is_crossed = only_a & only_y and only_b & only_x
        if is_crossed and x.shape == y.shape and not (only_a & only_x or only_b & only_y):
            evidence = (
                f"the candidate's {x.name} is the reference's {a.name}, and {y.name} is {b.name}"
            )
            return Cause("weights", "two weights have changed places", evidence)
    return None


def _words(weight: Entry) -> set[str]:
    return set(re.findall("[a-z]+", weight.path.lower()))


def unrelated_weight(context: FaultContext) -> Cause | None:
    if context.entry.stage is not Stage.PARAMETERS or context.entry.step or context.entry.size < 16:
        return None
    measured = context.ruling.measurement
    if context.ruling.pair.is_sampled and scale_error(measured) < 0.1 / np.sqrt(measured.elements):
        return None  # Too near in size for chance, so these may be the same values rearranged.
    ref, cand = (side.reshape(-1) - side.mean() for side in context.values)
    correlation = float(ref @ cand / (np.linalg.norm(ref) * np.linalg.norm(cand) + 1e-300))
    if abs(correlation) > max(_UNRELATED, 3 / np.sqrt(ref.size)):
        return None
    return Cause("weights", _NOT_LOADED, f"the two are unrelated (correlation {correlation:.2f})")


def missing_weight(context: FaultContext) -> Cause | None:
    """A parameter that the blamed code uses on one side only, such as a bias or an untied head."""
    if context.divergence.calls is None:
        return None
    alignment = context.judgement.alignment
    if not alignment.weights:
        return None  # A side that shows no weights lacks none in particular.
    compared = {call for ref, cand, _ in alignment.calls for call in (ref, cand)}
    for side, call in zip(("reference", "candidate"), context.divergence.calls, strict=True):
        children = (c for c in getattr(alignment, side).calls.values() if c.parent == call.id)
        modules = {(c.root, c.path) for c in (call, *(c for c in children if c not in compared))}
        names = [
            item.entry.name
            for item in context.judgement.unpaired
            if item.side == side
            and item.entry.role is Role.PARAMETER
            and belongs_to_weight(item.entry)
            and owner_key(weight_key(item.entry)) in modules
            and item.kind not in (UnpairedKind.TIED, UnpairedKind.FOLDED)
            and known_values(View(item.entry))[0].any()
        ]
        if names:
            text = "a parameter that one side lacks, or ties to another"
            return Cause("weights", text, f"only the {side} has {listed(dict.fromkeys(names))}")
    return None

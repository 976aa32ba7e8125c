"""Finds the layers that the candidate has folded the reference's next batch norm into."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracediff.align.model import Pair
from tracediff.align.names import attribute
from tracediff.align.sampling import SAME_WEIGHT, UNRELATED
from tracediff.align.side import ModuleKey, Side, module_key, owner_of
from tracediff.align.tensors.of_calls import CallPair
from tracediff.grouping import grouped
from tracediff.measure.floats import finite_floats
from tracediff.measure.values import common_sample
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Call, Entry


@dataclass(frozen=True)
class Norm:
    """A batch norm as it is in evaluation."""

    module: ModuleKey
    eps: float
    weights: Mapping[str, Entry]

    @classmethod
    def after(cls, side: Side, layer: ModuleKey) -> "Norm | None":
        """The one that takes this layer's output, and is called next."""
        first = side.calls_of[layer][0] if layer in side.calls_of else None
        call = first and _next_call(side, first)
        if not call or side.producer(call) is not first:
            return None
        keys = side.owned.get(module_key(call), ())
        weights = {attribute(name): side.weights[root, name] for root, name in keys}
        eps = call.settings.get("eps", call.settings.get("epsilon"))
        is_whole = not any(entry.absent or View(entry).is_sampled for entry in weights.values())
        is_norm = is_whole and weights.keys() >= {"mean", "var"}
        return cls(module_key(call), eps, weights) if is_norm and isinstance(eps, float) else None

    def read(self, name: str, default: float = 0.0) -> Array:
        entry = self.weights.get(name)
        return finite_floats(entry.read()).ravel() if entry else np.array(default)

    def folded_into(self, values: Array, channels: Array, *, is_bias: bool) -> Array:
        """`channels` says which output channel each of the values belongs to."""
        factor = self.read("weight", 1.0) / np.sqrt(self.read("var") + self.eps)
        shift = (self.read("bias") - self.read("mean") * factor) * is_bias
        return np.asarray(values * factor[channels] + shift[channels])


class Folding(NamedTuple):
    """The norm that was folded into a weight."""

    norm: Norm
    error: float
    """How far the candidate's weight is from what folding gives."""


def folded_weights(reference: Side, weights: Sequence[Pair]) -> dict[Pair, Folding]:
    """The weights of each layer that looks folded. The judge says whether it was done rightly."""
    paired = {owner_of(pair.reference.entry) for pair in weights}
    found: dict[Pair, Folding] = {}
    for layer, pairs in grouped(weights, lambda x: owner_of(x.reference.entry)).items():
        if (norm := Norm.after(reference, layer)) and norm.module not in paired:
            errors = {pair: _errors(pair, norm) for pair in pairs}
            folded, plain = errors[max(pairs, key=lambda pair: pair.reference.size)]
            if folded < min(plain + SAME_WEIGHT, UNRELATED):
                found |= {pair: Folding(norm, error) for pair, (error, _) in errors.items()}
    return found


def absorbed(candidate: Side, folded: Mapping[Pair, Folding]) -> dict[Entry, str]:
    """The candidate's layer for each weight of a folded norm, and for a bias that folding made."""
    layers: dict[Entry, str] = {}
    for pair, (norm, _) in folded.items():
        layer = owner_of(pair.candidate.entry)
        own = (candidate.weights[key] for key in candidate.owned[layer])
        layers |= dict.fromkeys([*norm.weights.values(), *own], layer[1])
    return layers


def with_folded_norms(
    reference: Side, calls: Iterable[CallPair], folded: Iterable[Pair]
) -> Iterator[CallPair]:
    """The calls whose outputs correspond: a folded layer's is the norm's."""
    layers = {owner_of(pair.reference.entry) for pair in folded}
    calls = list(calls)
    taken = {pair.reference for pair in calls}
    for pair in calls:
        if module_key(pair.reference) not in layers:
            yield pair
        elif (norm := _next_call(reference, pair.reference)) and norm not in taken:
            yield replace(pair, reference=norm, evidence="the norm is folded into this layer")


def _next_call(side: Side, call: Call) -> Call | None:
    return side.trace.calls.get(side.last_within[call.id] + 1)


def _errors(pair: Pair, norm: Norm) -> tuple[float, float]:
    """The relative error of the candidate's weight: against the folded one, and the plain one."""
    shape, views = pair.reference.shape, (pair.reference, pair.candidate)
    if not pair.is_measurable or shape[:1] != norm.weights["var"].shape:
        return math.inf, math.inf
    if pair.is_sampled:
        places, sides = common_sample(views)
        channels = places // math.prod(shape[1:])
    else:
        sides = [view.read().reshape(shape[0], -1) for view in views]
        channels = np.arange(shape[0])[:, None]
    with np.errstate(all="ignore"):
        ref, cand = map(finite_floats, sides)
        expected = norm.folded_into(ref, channels, is_bias=len(shape) == 1)
        return _relative_error(expected, cand), _relative_error(ref, cand)


def _relative_error(expected: Array, found: Array) -> float:
    error = np.linalg.norm(found - expected)
    return float(error and error / np.linalg.norm(expected)) if expected.size else math.inf

"""Recognises which activation function each side applied."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, permutations

import numpy as np

from tracediff.align.model import Pair
from tracediff.explain.context import Cause, FaultContext, elements_of
from tracediff.trace.dtypes import Array
from tracediff.trace.stages import Stage

_SAMPLE = 1 << 14
_NEAREST_OPERANDS = 4
_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x: Array) -> Array:
    result: Array = 0.5 + 0.5 * np.tanh(x / 2)
    return result


_FUNCTIONS: Mapping[str, Callable[[Array], Array]] = {
    "no activation": np.positive,
    "exact GELU (erf)": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "approximate GELU (tanh)": lambda x: (
        x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    ),
    "quick GELU (sigmoid)": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    **{f"leaky ReLU ({s})": lambda x, s=s: np.maximum(x, s * x) for s in (0.01, 0.1, 0.2, 0.3)},
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
}


def variant(context: FaultContext) -> Cause | None:
    if context.entry.stage not in (Stage.ACTIVATIONS, Stage.LOGITS) or context.entry.size < 16:
        return None
    pair, results = context.ruling.pair, _sampled(context.values)
    shape = pair.reference.shape if pair.is_sampled else context.values[0].shape
    options = list(_operands(context, shape))
    fits = [list(map(_best_fit, inputs, gates, results)) for inputs, gates in options]
    if fits:
        chosen = np.argmin([[error for _, error in fit] for fit in fits], axis=0)
        ref, cand = fits[chosen[0]][0], fits[chosen[1]][1]
        if max(ref[1], cand[1]) <= min(context.allowed, 0.02):
            if ref[0] != cand[0]:
                evidence = f"the reference applies {ref[0]}, and the candidate {cand[0]}"
                return Cause("activation", "a different activation function", evidence)
            if fits[chosen[0]][1][1] > 0.1:
                evidence = f"the candidate applies {ref[0]} to the other of the two tensors"
                return Cause("activation", "the gate and its operand are swapped", evidence)
    for side, (given, result) in (("reference", results[::-1]), ("candidate", results)):
        name, error = _best_fit(given, np.ones(1), result)
        is_close = error <= min(context.allowed, 0.02)
        if is_close and _FUNCTIONS[name] is not np.positive and context.error > 0.1:
            evidence = f"the {side} is {name} of the other"
            return Cause("activation", "an activation function on one side only", evidence)
    return None


def _operands(
    context: FaultContext, shape: tuple[int, ...]
) -> Iterator[tuple[list[Array], list[Array]]]:
    """Each side's input to the activation, and what its result is then multiplied by."""
    pairs = (ruling.pair for ruling in islice(context.operands(), 2 * _NEAREST_OPERANDS))
    pairs = (pair for pair in pairs if pair.is_sampled == context.ruling.pair.is_sampled)
    operands = [part for pair in pairs for part in _parts(pair, shape)][:_NEAREST_OPERANDS]
    for operand in operands:
        yield operand, [np.ones(1), np.ones(1)]
    yield from permutations(operands, 2)


def _parts(pair: Pair, shape: tuple[int, ...]) -> Iterator[list[Array]]:
    if pair.reference.shape == shape:
        yield _sampled(elements_of(pair))
    elif shape and not pair.is_sampled and pair.reference.shape == (*shape[:-1], 2 * shape[-1]):
        halves = (np.split(side, 2, axis=-1) for side in elements_of(pair))
        yield from map(_sampled, zip(*halves, strict=True))


def _sampled(sides: tuple[Array, ...]) -> list[Array]:
    return [side.reshape(-1)[:: max(side.size // _SAMPLE, 1) | 1] for side in sides]


def _best_fit(given: Array, gate: Array, result: Array) -> tuple[str, float]:
    """Each error is relative to its element, since variants differ most in the tail."""
    if given.shape != result.shape or not result.any():
        return "", math.inf
    scale = np.abs(result) + 0.02 * np.abs(gate) * min(float(np.std(given)), 1.0)
    errors = {
        name: float(np.mean(np.abs(function(given) * gate - result)[scale > 0] / scale[scale > 0]))
        for name, function in _FUNCTIONS.items()
    }
    best = min(errors, key=errors.__getitem__)
    return best, errors[best]

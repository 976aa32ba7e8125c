"""The usual tests of a kernel, and the search that shows whether a mutant is wrong at all.

None of it uses tracediff.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import jax
import mlx.core as mx
import numpy as np
import torch

from benchmarks.kernels.drawing import normal

_DRAWS = 40
_MARGIN = 10
_LEAST_ERROR = 1e-5
LOOSE = {"rtol": 1e-2, "atol": 1e-2}
"""KernelBench's tolerance."""


def values(kernel: ModuleType, name: str, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """The results of the reference or the candidate, and then the gradients."""
    function, names = getattr(kernel, name), list(inspect.signature(kernel.reference).parameters)
    if isinstance(arguments[0], torch.Tensor):
        return _in_torch(function, arguments)
    places = [names.index(name) for name in getattr(kernel, "GRADIENTS", ())]
    found = jax.tree.leaves(function(*arguments))
    if places:
        grad = mx.grad if isinstance(arguments[0], mx.array) else jax.grad
        found += jax.tree.leaves(grad(partial(_loss, function), places)(*arguments))
    return list(map(_as_torch, found))


def _in_torch(function: Callable[..., Any], arguments: Sequence[Any]) -> list[torch.Tensor]:
    copies = [
        x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x
        for x in arguments
    ]
    results = jax.tree.leaves(function(*copies))
    leaves = [x for x in copies if getattr(x, "requires_grad", False)]
    if leaves:
        _loss(lambda: results).backward()
    gradients = (torch.zeros_like(x) if x.grad is None else x.grad for x in leaves)
    return [x.detach() for x in (*results, *gradients)]


def _loss(function: Callable[..., Any], *arguments: Any) -> Any:
    results = jax.tree.leaves(function(*arguments))
    return sum((y * _like(y, normal(*y.shape, seed=99))).sum() for y in results if _is_float(y))


def _is_float(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", ""))


def _like(tensor: Any, floats: Any) -> Any:
    if torch.is_tensor(tensor):
        return torch.tensor(floats).to(tensor.dtype).requires_grad_(_is_leaf(tensor))
    return (mx.array if isinstance(tensor, mx.array) else jax.numpy.array)(floats).astype(
        tensor.dtype
    )


def _is_leaf(tensor: torch.Tensor) -> bool:
    return bool(tensor.requires_grad and tensor.is_leaf)


def _as_torch(tensor: Any) -> torch.Tensor:
    dtype = str(tensor.dtype).rpartition(".")[2]
    wide = tensor.astype(mx.float32) if isinstance(tensor, mx.array) else tensor
    return torch.tensor(np.asarray(wide, np.float64)).to(getattr(torch, dtype))


def random_inputs(kernel: ModuleType) -> Iterator[list[Any]]:
    """Five like the example: each float tensor has the example's mean and spread."""
    for seed in range(5):
        random = np.random.default_rng(seed)
        yield [_redrawn(x, random) if _is_float(x) else x for x in kernel.example()]


def _redrawn(tensor: Any, random: np.random.Generator) -> Any:
    old = (tensor.detach() if torch.is_tensor(tensor) else _as_torch(tensor)).double().numpy()
    new = random.normal(old.mean(), old.std(), old.shape).clip(old.min(), old.max())
    return _like(tensor, new.astype(np.float32))


def is_close(kernel: ModuleType, arguments: Sequence[Any], **tolerance: Any) -> bool:
    expected = values(kernel, "reference", arguments)
    try:
        found = values(kernel, "candidate", arguments)
        torch.testing.assert_close(found, expected, check_dtype=False, **tolerance)
    except Exception:
        return False
    return True


def is_wrong(mutant: ModuleType, original: ModuleType) -> bool:
    """Whether, on one of its author's broad draws, it has ten times the original's error.

    An input that it refuses shows nothing.
    """
    random = np.random.default_rng(0)
    for arguments in (original.example(), *(original.draw(random) for _ in range(_DRAWS))):
        try:
            found = values(mutant, "candidate", arguments)
            expected, usual = (values(original, x, arguments) for x in ("reference", "candidate"))
        except Exception:
            continue
        if len(found) != len(expected) or any(map(_is_far, found, usual, expected)):
            return True
    return False


def _is_far(found: torch.Tensor, usual: torch.Tensor, expected: torch.Tensor) -> bool:
    if found.shape != expected.shape:
        return True
    rounding = torch.finfo(usual.dtype).eps / 2 if usual.is_floating_point() else 0
    found, usual, expected = found.double(), usual.double(), expected.double()
    least = max((usual - expected).norm(), max(rounding, _LEAST_ERROR) * expected.norm())
    is_judged = usual.isfinite().all() and expected.isfinite().all()
    return bool(is_judged and not (found - expected).norm() <= _MARGIN * least)

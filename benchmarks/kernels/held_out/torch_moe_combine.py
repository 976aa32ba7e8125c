"""Gated gather of bfloat16 expert outputs per token (-1 drops a slot), with its own backward."""

from typing import Any

import numpy as np
import torch

from benchmarks.kernels.drawing import floats, normal, size, tensor

TOKENS = 64


def reference(experts: Any, gates: Any, slots: Any) -> Any:
    rows = experts.float()[slots.clamp(min=0)]
    weights = torch.where(slots >= 0, gates.float(), 0.0)
    return (rows * weights[:, :, None]).sum(1).to(experts.dtype)


def routes(slots: Any) -> Any:
    for start in range(0, slots.shape[0], TOKENS):
        for choice in range(slots.shape[1]):
            column = slots[start : start + TOKENS, choice]
            kept = torch.nonzero(column >= 0)[:, 0]
            yield start + kept, choice, column[kept]


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, experts: Any, gates: Any, slots: Any) -> Any:
        out = experts.new_zeros((slots.shape[0], experts.shape[1]), dtype=torch.float32)
        for tokens, choice, rows in routes(slots):
            out[tokens] += experts[rows].float() * gates[tokens, choice].float()[:, None]
        ctx.save_for_backward(experts, gates, slots)
        return out.to(experts.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        experts, gates, slots = ctx.saved_tensors
        dexperts = torch.zeros_like(experts, dtype=torch.float32)
        dgates = torch.zeros_like(gates)
        for tokens, choice, rows in routes(slots):
            upstream = grad[tokens].float()
            dexperts.index_add_(0, rows, upstream * gates[tokens, choice].float()[:, None])
            dgates[tokens, choice] = (upstream * experts[rows].float()).sum(1).to(gates.dtype)
        return dexperts.to(experts.dtype), dgates, None


def candidate(experts: Any, gates: Any, slots: Any) -> Any:
    assert experts.ndim == slots.ndim == 2 and gates.shape == slots.shape
    assert slots.dtype in (torch.int32, torch.int64) and (slots < experts.shape[0]).all()
    return Combine.apply(experts, gates, slots)


def example() -> tuple[Any, ...]:
    random = np.random.default_rng(1)
    experts = tensor(normal(128, 64), torch.bfloat16, grad=True)
    gates = tensor(random.dirichlet([1, 1], 64), torch.bfloat16, grad=True)
    return experts, gates, tensor(random.permutation(128).reshape(64, 2), torch.int64)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    rows, dim, tokens, choices = size(random), size(random), size(random), size(random, 8)
    slots = random.integers(0, rows, (tokens, choices))
    slots[random.random(slots.shape) < random.choice([0.0, 0.1, 0.5])] = -1
    experts = tensor(floats(random, rows, dim), torch.bfloat16, grad=True)
    gates = tensor(floats(random, tokens, choices, widest=5), torch.bfloat16, grad=True)
    return experts, gates, tensor(slots, torch.int64)

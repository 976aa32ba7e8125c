"""Causal attention in bfloat16, with an online softmax and its own backward pass."""

from typing import Any

import numpy as np
import torch

from benchmarks.kernels.drawing import floats, normal, size, tensor

TILE = 64


def scores_of(q: Any, k: Any, start: int) -> Any:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    is_ahead = start + torch.arange(k.shape[-2]) > torch.arange(q.shape[-2])[:, None]
    return scores.masked_fill(is_ahead, -torch.inf)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Any, k: Any, v: Any) -> Any:
        peak = torch.full((*q.shape[:-1], 1), -torch.inf)
        total, out = torch.zeros_like(peak), torch.zeros(q.shape)
        for start in range(0, k.shape[-2], TILE):
            tile = slice(start, start + TILE)
            scores = scores_of(q.float(), k[..., tile, :].float(), start)
            higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, fading = (scores - higher).exp(), (peak - higher).exp()
            total = total * fading + weights.sum(-1, keepdim=True)
            out = out * fading + weights.to(q.dtype).float() @ v[..., tile, :].float()
            peak = higher
        out = (out / total).to(q.dtype)
        context.save_for_backward(q, k, v, out, peak + total.log())
        return out

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        q, k, v, out, log_total, gradient = (x.float() for x in (*context.saved_tensors, gradient))
        dq, dk, dv = torch.zeros(q.shape), torch.zeros(k.shape), torch.zeros(v.shape)
        mean = (gradient * out).sum(-1, keepdim=True)
        for start in range(0, k.shape[-2], TILE):
            tile = slice(start, start + TILE)
            weights = (scores_of(q, k[..., tile, :], start) - log_total).exp()
            slopes = weights * (gradient @ v[..., tile, :].mT - mean) * q.shape[-1] ** -0.5
            dq += slopes @ k[..., tile, :]
            dk[..., tile, :] = slopes.mT @ q
            dv[..., tile, :] = weights.mT @ gradient
        return dq, dk, dv


def candidate(q: Any, k: Any, v: Any) -> Any:
    return Attention.apply(q, k, v)


def reference(q: Any, k: Any, v: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def example() -> tuple[Any, ...]:
    return tuple(tensor(normal(2, 64, 32, seed=n), torch.bfloat16, grad=True) for n in range(3))


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    shape = size(random, 4), size(random), size(random, 64)
    drawn = (floats(random, *shape, widest=10) for _ in range(3))
    return tuple(tensor(values, torch.bfloat16, grad=True) for values in drawn)

"""A small T5 in transformers, and a port to MLX that is laid out in its own way."""

import re
from typing import Any

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx import nn

from benchmarks.ports.port import Port

_WIDTH, _HEADS, _VOCABULARY, _LAYERS, _BUCKETS, _FARTHEST = 48, 3, 90, 2, 8, 20
_MASK = (np.arange(14) < np.array([[14], [8]])).astype(np.int64)
_SOURCE = np.random.default_rng(0).integers(1, _VOCABULARY, size=_MASK.shape) * _MASK
_TARGET = np.random.default_rng(1).integers(1, _VOCABULARY, size=(2, 9))


class Positions(nn.Module):
    def __init__(self, *, both_ways: bool) -> None:
        super().__init__()
        self.both_ways = both_ways
        self.table = nn.Embedding(_BUCKETS, _HEADS)

    def __call__(self, length: int) -> Any:
        lead = mx.arange(length) - mx.arange(length)[:, None]
        count = _BUCKETS // 2 if self.both_ways else _BUCKETS
        first = (lead > 0) * count if self.both_ways else 0
        distance, exact = mx.abs(lead) if self.both_ways else mx.maximum(-lead, 0), count // 2
        share = mx.log(mx.maximum(distance, 1) / exact) / float(np.log(_FARTHEST / exact))
        far = mx.minimum(exact + (share * (count - exact)).astype(mx.int32), count - 1)
        return self.table(first + mx.where(distance < exact, distance, far)).transpose(2, 0, 1)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(_WIDTH, _WIDTH, False) for _ in range(4))

    def __call__(self, x: Any, memory: Any, bias: Any) -> Any:
        q, k, v = (
            y.reshape(*y.shape[:2], _HEADS, -1).swapaxes(1, 2)
            for y in (self.wq(x), self.wk(memory), self.wv(memory))
        )
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=1.0, mask=bias)
        return self.wo(mixed.swapaxes(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, *, decodes: bool) -> None:
        super().__init__()
        self.norms = [nn.RMSNorm(_WIDTH, 1e-6) for _ in range(2 + decodes)]
        self.own = Attention()
        self.cross = Attention() if decodes else None
        self.up, self.down = nn.Linear(_WIDTH, 80, False), nn.Linear(80, _WIDTH, False)

    def __call__(self, x: Any, bias: Any, memory: Any, padding: Any) -> Any:
        normed = self.norms[0](x)
        x = x + self.own(normed, normed, bias)
        if self.cross is not None:
            x = x + self.cross(self.norms[1](x), memory, padding)
        return x + self.down(nn.relu(self.up(self.norms[-1](x))))


class Stack(nn.Module):
    def __init__(self, *, decodes: bool) -> None:
        super().__init__()
        self.positions = Positions(both_ways=not decodes)
        self.blocks = [Block(decodes=decodes) for _ in range(_LAYERS)]
        self.norm = nn.RMSNorm(_WIDTH, 1e-6)

    def __call__(self, x: Any, mask: Any, memory: Any = None, padding: Any = None) -> Any:
        bias = self.positions(x.shape[1]) + mask
        for block in self.blocks:
            x = block(x, bias, memory, padding)
        return self.norm(x)


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_VOCABULARY, _WIDTH)
        self.encoder, self.decoder = Stack(decodes=False), Stack(decodes=True)

    def __call__(self, source: Any, source_mask: Any, target: Any) -> Any:
        dtype = self.words.weight.dtype
        padding = mx.where(source_mask[:, None, None] > 0, 0, -1e9).astype(dtype)
        causal = nn.MultiHeadAttention.create_additive_causal_mask(target.shape[1], dtype)
        memory = self.encoder(self.words(source), padding)
        hidden = self.decoder(self.words(target), causal, memory, padding)
        return self.words.as_linear(hidden * _WIDTH**-0.5)


def in_torch() -> Port:
    config = transformers.T5Config(
        vocab_size=_VOCABULARY,
        d_model=_WIDTH,
        d_kv=_WIDTH // _HEADS,
        d_ff=80,
        num_layers=_LAYERS,
        num_heads=_HEADS,
        relative_attention_num_buckets=_BUCKETS,
        relative_attention_max_distance=_FARTHEST,
    )
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or "relative" in name:
                weight.add_(torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 1.0))
    given = {"input_ids": _SOURCE, "attention_mask": _MASK, "decoder_input_ids": _TARGET}
    inputs = {name: torch.tensor(values) for name, values in given.items()}
    return Port(model, torch.no_grad()(lambda: model(**inputs)))


def in_mlx(dtype: str) -> Port:
    model = Translator()
    weights = in_torch().model.named_parameters()
    model.load_weights([(_renamed(name), mx.array(w.detach().numpy())) for name, w in weights])
    model.set_dtype(getattr(mx, dtype))
    return Port(model, lambda: mx.eval(model(*map(mx.array, (_SOURCE, _MASK, _TARGET)))))


def _renamed(name: str) -> str:
    for old, new in {
        "shared": "words",
        r"block.*relative_attention_bias": "positions.table",
        r"block\.": "blocks.",
        "final_layer_norm": "norm",
        r"layer.(\d).layer_norm": r"norms.\1",
        "layer.0.SelfAttention.": "own.w",
        "layer.1.EncDecAttention.": "cross.w",
        r"layer.\d.DenseReluDense.wi": "up",
        r"layer.\d.DenseReluDense.wo": "down",
    }.items():
        name = re.sub(old, new, name)
    return name

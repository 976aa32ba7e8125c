"""The pretrained MiniLM on a padded batch: transformers, and a linen port with automatic names."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from flax import linen as nn

from benchmarks.ports.port import Port

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = (
    "A small boat drifted past the old stone bridge at dawn, and nobody on the bank saw it go.",
    "The cat sleeps.",
    "Rain is expected over the hills by Tuesday evening.",
)
WIDTH, HEADS, DEPTH, EPS = 384, 12, 6, 1e-12


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x: Any, mask: Any) -> Any:
        q, k, v = (nn.DenseGeneral((HEADS, WIDTH // HEADS))(x) for _ in range(3))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (WIDTH // HEADS) ** -0.5
        scores = jnp.where(mask[:, None, None, :], scores, jnp.finfo(scores.dtype).min)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), v)
        return nn.DenseGeneral(WIDTH, axis=(-2, -1))(mixed)


class FeedForward(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(x), approximate=False)
        return nn.Dense(WIDTH)(hidden)


class Layer(nn.Module):
    attention: Any = Attention
    feed_forward: Any = FeedForward

    @nn.compact
    def __call__(self, x: Any, mask: Any) -> tuple[Any, None]:
        x = nn.LayerNorm(EPS)(x + self.attention()(x, mask))
        return nn.LayerNorm(EPS)(x + self.feed_forward()(x)), None


class Encoder(nn.Module):
    layers: Sequence[Any] = (Layer,) * DEPTH
    scanned: bool = False

    @nn.compact
    def __call__(self, tokens: Any, attention_mask: Any) -> Any:
        x = nn.Embed(30522, WIDTH)(tokens) + nn.Embed(2, WIDTH)(jnp.zeros_like(tokens))
        x = nn.LayerNorm(EPS)(x + nn.Embed(512, WIDTH)(jnp.arange(tokens.shape[1])[None]))
        mask = attention_mask > 0
        if self.scanned:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return nn.scan(self.layers[0], in_axes=nn.broadcast, length=DEPTH, **axes)()(x, mask)[0]
        for layer in self.layers:
            x, _ = layer()(x, mask)
        return x


def batch(sentences: Sequence[str] = SENTENCES, bucket: int | None = None) -> Mapping[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    padding = {"padding": "max_length", "max_length": bucket} if bucket else {"padding": True}
    encoded = tokenizer(list(sentences), return_tensors="np", **padding)
    return {key: encoded[key] for key in ("input_ids", "attention_mask")}


def in_torch(inputs: Mapping[str, Any], dtype: str = "float32", attention: str = "eager") -> Port:
    model = transformers.BertModel.from_pretrained(
        NAME, dtype=getattr(torch, dtype), attn_implementation=attention, add_pooling_layer=False
    ).eval()
    tensors = {key: torch.from_numpy(value) for key, value in inputs.items()}
    return Port(model, torch.no_grad()(lambda: model(**tensors)))


def in_linen(
    inputs: Mapping[str, Any], dtype: str = "float32", model: Any = None, *, jit: bool = False
) -> Port:
    """The port's `model` is its parameters."""
    model = model or Encoder()
    parameters = jax.tree.map(lambda w: jnp.asarray(w, dtype), _parameters(model.scanned))
    apply = jax.jit(model.apply) if jit else model.apply
    arrays = [jnp.asarray(inputs[key]) for key in ("input_ids", "attention_mask")]
    return Port(parameters, lambda: jax.block_until_ready(apply({"params": parameters}, *arrays)))


@cache
def _parameters(scanned: bool) -> dict[str, Any]:
    saved = {name: w.numpy() for name, w in in_torch({}).model.state_dict().items()}

    def dense(name: str, given: tuple[int, ...] = (-1,), made: tuple[int, ...] = ()) -> Any:
        kernel, bias = saved[f"{name}.weight"].T, saved[f"{name}.bias"]
        made = made or bias.shape
        return {"kernel": kernel.reshape(*given, *made), "bias": bias.reshape(made)}

    def norm(name: str) -> Any:
        return {"scale": saved[f"{name}.LayerNorm.weight"], "bias": saved[f"{name}.LayerNorm.bias"]}

    def layer(name: str) -> Any:
        heads = (HEADS, WIDTH // HEADS)
        parts = [dense(f"{name}.attention.self.{p}", made=heads) for p in ("query", "key", "value")]
        parts.append(dense(f"{name}.attention.output.dense", given=heads))
        return {
            "Attention_0": {f"DenseGeneral_{n}": part for n, part in enumerate(parts)},
            "LayerNorm_0": norm(f"{name}.attention.output"),
            "FeedForward_0": {
                "Dense_0": dense(f"{name}.intermediate.dense"),
                "Dense_1": dense(f"{name}.output.dense"),
            },
            "LayerNorm_1": norm(f"{name}.output"),
        }

    layers = {f"Layer_{n}": layer(f"encoder.layer.{n}") for n in range(DEPTH)}
    if scanned:
        layers = {"ScanLayer_0": jax.tree.map(lambda *ws: np.stack(ws), *layers.values())}
    tables = (
        saved[f"embeddings.{k}_embeddings.weight"] for k in ("word", "token_type", "position")
    )
    embeddings = {f"Embed_{n}": {"embedding": table} for n, table in enumerate(tables)}
    return embeddings | {"LayerNorm_0": norm("embeddings")} | layers

"""Faults in cached decoding, and in a mixture of experts."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from benchmarks.faults.model import FLOAT32, HALF, Case, Fault, planted
from benchmarks.faults.plants import around, code, value
from benchmarks.faults.subjects import decoder


def cases() -> Iterator[Case]:
    yield from planted(decoder("qwen2", "cached", chunks=((14,), (6, 5, 1, 1, 1))), _cached())
    yield from planted(decoder("mixtral"), _experts_in_mlx())
    yield from planted(decoder("mixtral", "sdpa", backend="sdpa"), _experts_in_torch())
    for model in ("deepseek_v3", "dots1"):
        yield from planted(decoder(model, "router", backend="sdpa", length=32), _biased_router())


def _cached() -> list[Fault]:
    attention = "model.layers.1.self_attn"
    corner = "mask=mx.tril(mx.ones((L, keys.shape[2]), mx.bool_)) if L > 1 else None"
    fetched = "keys, values = cache.update_and_fetch(keys, values)"
    trimmed = f"{fetched}\n            if L == 1: keys, values = keys[:, :, -8:], values[:, :, -8:]"
    down = "model.layers.1.mlp.down_proj"
    return [
        Fault(
            "mask-at-wrong-corner",
            code(attention, "mask=mask", corner),
            "activations",
            attention,
            ["mask", "cache"],
        ),
        Fault(
            "rope-offset-forgotten",
            code(attention, "queries, offset=cache.offset", "queries"),
            "activations",
            attention,
            ["position", "cache"],
        ),
        Fault(
            "cache-trimmed",
            code(attention, fetched, trimmed),
            "activations",
            attention,
            ["mask", "cache"],
            held_out=True,
        ),
        Fault(
            "one-token-fills-row-0",
            around(down, _first_row_only),
            "activations",
            down,
            ["unwritten"],
        ),
    ]


def _experts_in_mlx() -> list[Fault]:
    ours, theirs = "model.layers.1.mlp", "model.layers.1.block_sparse_moe"
    unnormalised = "mx.take_along_axis(mx.softmax(gates, axis=-1), inds, axis=-1)"
    return [
        Fault(
            "weights-not-renormalised",
            code(theirs, "mx.softmax(scores, axis=-1, precise=True)", unnormalised),
            "activations",
            ours,
            ["factor"],
            FLOAT32,
        ),
        Fault(
            "one-expert-too-few",
            value(f"{theirs}.num_experts_per_tok", lambda _: 1),
            "activations",
            ours,
            ["setting"],
            FLOAT32,
            held_out=True,
        ),
    ]


def _experts_in_torch() -> list[Fault]:
    router = "model.layers.1.mlp.gate"
    skipping = "router_probs[:, 3] = 0\n        router_top_value, router_indices ="
    return [
        Fault(
            "weights-not-renormalised",
            code(router, "router_top_value /= ", "_ = "),
            "activations",
            router,
            ["factor"],
            HALF,
        ),
        Fault(
            "one-expert-never-chosen",
            code(router, "router_top_value, router_indices =", skipping),
            "activations",
            router,
            ["operation"],
        ),
    ]


def _biased_router() -> list[Fault]:
    router = "model.layers.1.mlp.gate"
    edits = {
        "bias-forgotten": ("scores + self.e_score_correction_bias", "scores", ["operation"]),
        "groups-ignored": ("k=self.topk_group", "k=self.num_group", []),
        "other-scale": ("* self.routed_scaling_factor", "* 2.0", ["factor"]),
    }
    return [
        Fault(name, code(router, old, new), "activations", router, causes, ("float32", "bfloat16"))
        for name, (old, new, causes) in edits.items()
    ]


def _first_row_only(correct: Any, _: Any, x: Any) -> Any:
    y = correct(x)
    return y if y.shape[1] > 1 else mx.concatenate([y[:1], mx.zeros_like(y[1:])])

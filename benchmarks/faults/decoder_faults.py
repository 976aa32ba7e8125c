"""Faults in mlx-lm's ports of small language models."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn

from benchmarks.faults.model import FLOAT32, Case, Fault, Plant, planted
from benchmarks.faults.plants import around, code, together, value
from benchmarks.faults.subjects import decoder

_CAUSAL = "mx.tril(mx.ones((L, L), mx.bool_))"


def cases() -> Iterator[Case]:
    yield from planted(decoder("llama"), _llama())
    yield from planted(decoder("llama", "long", length=400), _long_llama())
    yield from planted(decoder("gemma2", "capped", final_logit_softcapping=2.0), _gemma2())
    yield from planted(decoder("phi3"), _phi3())
    yield from planted(decoder("mamba"), _mamba())
    yield from found_in_the_wild()
    wide = together(*(window_of(6, layer) for layer in (0, 2)))
    fault = Fault("window-one-too-wide", wide, "activations", "model.layers.0.self_attn", ["mask"])
    yield from planted(decoder("gemma2", "window", sliding_window=5), [fault])


def window_of(width: int, layer: int) -> Plant:
    line = "B, L, D = x.shape"
    return code(
        f"model.layers.{layer}.self_attn", line, f"{line}; mask = mx.triu(mask, {1 - width})"
    )


def found_in_the_wild() -> Iterator[Case]:
    """Differences between transformers and mlx-lm as they are released. Nothing is planted."""
    gelu = Fault("gelu-variant", str, "activations", "gpt_neox.layers.0.mlp", ["activation"])
    yield from planted(decoder("gpt_neox", "erf", hidden_act="gelu"), [gelu])
    window = Fault("window-ignored", str, "activations", "model.layers.0.self_attn", ["mask"])
    yield from planted(decoder("gemma2", "window", sliding_window=5), [window])


def _llama() -> list[Fault]:
    layer = "model.layers.1"
    attention, mlp, norm = f"{layer}.self_attn", f"{layer}.mlp", f"{layer}.input_layernorm"

    def fault(name: str, plant: Any, module: str, causes: list[str], **more: Any) -> Fault:
        return Fault(name, plant, "activations", module, causes, **more)

    def swap_weights(model: Any) -> None:
        block = model.layers[1].mlp
        block.gate_proj.weight, block.up_proj.weight = block.up_proj.weight, block.gate_proj.weight

    tiled = (
        "keys, values = (mx.tile(t, (1, 2, 1, 1)) for t in (keys, values))\n        output = scaled"
    )
    return [
        fault(
            "rope-on-queries-only",
            code(attention, "keys = self.rope(keys)\n", "pass\n"),
            attention,
            ["position"],
        ),
        fault(
            "window-where-none",
            code(attention, "mask=mask", f"mask=mx.triu({_CAUSAL}, -5)"),
            attention,
            ["mask"],
        ),
        fault(
            "mask-one-ahead",
            code(attention, "mask=mask", "mask=mx.tril(mx.ones((L, L), mx.bool_), 1)"),
            attention,
            ["mask"],
            held_out=True,
        ),
        fault(
            "heads-not-transposed",
            code(attention, "output.transpose(0, 2, 1, 3)", "output"),
            attention,
            ["permutation"],
        ),
        fault(
            "kv-heads-tiled",
            code(attention, "output = scaled", tiled),
            attention,
            ["heads"],
            held_out=True,
        ),
        fault(
            "gelu-for-silu",
            code(
                mlp,
                "swiglu(self.gate_proj(x), self.up_proj(x))",
                "nn.gelu(self.gate_proj(x)) * self.up_proj(x)",
            ),
            mlp,
            ["activation"],
        ),
        fault("residual-dropped", code(layer, "out = h + r", "out = r"), layer, ["residual"]),
        fault(
            "residual-from-input",
            code(layer, "out = h + r", "out = x + r"),
            layer,
            ["residual"],
            held_out=True,
        ),
        fault(
            "norm-subtracts-mean",
            around(norm, lambda f, _, x: f(x - x.mean(-1, keepdims=True))),
            norm,
            ["normalization"],
            held_out=True,
        ),
        fault(
            "norm-rounds-early",
            around(norm, _rounds_before_gain),
            norm,
            ["precision"],
            dtypes=FLOAT32,
        ),
        fault(
            "eps-in-code",
            around(norm, lambda _, m, x: mx.fast.rms_norm(x, m.weight, 1e-3)),
            norm,
            ["eps"],
        ),
        fault(
            "output-scaled-2%",
            around(f"{mlp}.down_proj", lambda f, _, x: 1.02 * f(x)),
            f"{mlp}.down_proj",
            ["factor"],
        ),
        fault(
            "clipped-qkv",
            around(f"{attention}.v_proj", lambda f, _, x: mx.clip(f(x), -2, 2)),
            f"{attention}.v_proj",
            ["clamp"],
            held_out=True,
        ),
        Fault(
            "weights-swapped", swap_weights, "parameters", f"{mlp}.gate_proj.weight", ["weights"]
        ),
        Fault(
            "weight-not-loaded",
            value(f"{mlp}.up_proj", _fresh_linear),
            "parameters",
            f"{mlp}.up_proj.weight",
            ["weights"],
        ),
        Fault(
            "weight-via-fp16",
            value(f"{mlp}.up_proj.weight", lambda w: w.astype(mx.float16).astype(w.dtype)),
            "parameters",
            f"{mlp}.up_proj.weight",
            ["precision"],
            FLOAT32,
            held_out=True,
        ),
        Fault(
            "head-wrongly-tied",
            together(value("args.tie_word_embeddings", lambda _: True), lambda m: m.pop("lm_head")),
            "logits",
            "LlamaForCausalLM",
            ["weights"],
        ),
    ]


def _long_llama() -> list[Fault]:
    attention = "model.layers.1.self_attn"
    plant = around(f"{attention}.rope", _rope_with_rounded_positions)
    return [Fault("rope-angles-in-bf16", plant, "activations", attention, ["position"])]


def _gemma2() -> list[Fault]:
    norm = "model.layers.1.pre_feedforward_layernorm"
    return [
        Fault(
            "embedding-not-scaled",
            code("model", "h * (self.args.hidden_size**0.5)", "h"),
            "activations",
            "model.embed_tokens",
            ["factor"],
        ),
        Fault(
            "gain-without-the-1",
            code(norm, "1.0 + self.weight", "self.weight"),
            "activations",
            norm,
            ["factor"],
        ),
        Fault(
            "soft-cap-dropped",
            value("final_logit_softcapping", lambda _: 1e3),
            "logits",
            "Gemma2ForCausalLM",
            ["clamp"],
        ),
    ]


def _phi3() -> list[Fault]:
    attention, mlp = "model.layers.1.self_attn", "model.layers.1.mlp"
    return [
        Fault(
            "gate-and-up-swapped",
            code(mlp, "gate, x = mx.split", "x, gate = mx.split"),
            "activations",
            mlp,
            ["activation"],
        ),
        Fault(
            "rope-pairing",
            value(f"{attention}.rope.traditional", lambda _: True),
            "activations",
            attention,
            ["position"],
        ),
        Fault(
            "scale-by-width",
            value(f"{attention}.scale", lambda _: 64**-0.5),
            "activations",
            attention,
            ["attention_scale", "setting"],
        ),
    ]


def _mamba() -> list[Fault]:
    mixer = "backbone.layers.1.mixer"
    return [
        Fault("skip-term-dropped", code(mixer, "y = y + D * x", "pass"), "activations", mixer, []),
        Fault(
            "convolution-not-causal",
            code(mixer, "(K - 1, 0)", "(K - 2, 1)"),
            "activations",
            mixer,
            ["shift"],
        ),
    ]


def _rounds_before_gain(_: Any, norm: Any, x: Any) -> Any:
    return mx.fast.rms_norm(x, None, norm.eps).astype(mx.bfloat16).astype(x.dtype) * norm.weight


def _fresh_linear(linear: Any) -> Any:
    mx.random.seed(0)
    fresh = nn.Linear(*reversed(linear.weight.shape), bias=False)
    fresh.set_dtype(linear.weight.dtype)
    return fresh


def _rope_with_rounded_positions(_: Any, rope: Any, x: Any) -> Any:
    positions = mx.arange(x.shape[2]).astype(mx.bfloat16).astype(mx.float32)
    angles = positions[:, None] * rope.base ** (-mx.arange(0, rope.dims, 2) / rope.dims)
    a, b = mx.split(x, 2, axis=-1)
    cos, sin = mx.cos(angles), mx.sin(angles)
    return mx.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)

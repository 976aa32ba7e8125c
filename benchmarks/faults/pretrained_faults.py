"""Faults in the MLX ports of pretrained language models."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from benchmarks.faults.model import FLOAT32, Case, Fault, planted
from benchmarks.faults.plants import around, code, value
from benchmarks.faults.subjects import decoder


def cases() -> Iterator[Case]:
    yield from planted(decoder("distilgpt2"), _distilgpt2())
    yield from planted(decoder("smollm2", length=12), _smollm2())


def _distilgpt2() -> list[Fault]:
    def fault(name: str, plant: Any, module: str, causes: list[str], **more: Any) -> Fault:
        stage = "parameters" if module.endswith(("weight", "bias")) else "activations"
        return Fault(name, plant, stage, f"transformer.{module}".rstrip("."), causes, **more)

    attention, mlp = "model.h.3.attn", "model.h.3.mlp"
    return [
        fault("gelu-variant", code(mlp, "nn.gelu_approx", "nn.gelu"), "h.3.mlp", ["activation"]),
        fault(
            "quick-gelu", code(mlp, "gelu_approx", "gelu_fast_approx"), "h.3.mlp", ["activation"]
        ),
        fault("default-eps", value("model.h.3.ln_2.eps", lambda _: 1e-6), "h.3.ln_2", ["eps"]),
        fault("no-mask", code(attention, "mask=mask", "mask=None"), "h.3.attn", ["mask"]),
        fault(
            "scale-dropped",
            value(f"{attention}.scale", lambda _: 1.0),
            "h.3.attn",
            ["attention_scale", "setting"],
        ),
        fault(
            "weight-transposed",
            value(f"{attention}.c_proj.weight", lambda w: w.T),
            "h.3.attn.c_proj",
            ["transpose"],
        ),
        fault(
            "bias-twice",
            around(f"{mlp}.c_proj", lambda f, m, x: f(x) + m.bias),
            "h.3.mlp.c_proj",
            ["offset"],
        ),
        fault(
            "positions-from-1",
            code("model", "offset = 0", "offset = 1"),
            "",
            ["offset", "shift"],
            held_out=True,
        ),
        fault(
            "operands-in-bf16",
            around(f"{mlp}.c_fc", _rounded_operands),
            "h.3.mlp.c_fc",
            ["precision"],
            dtypes=FLOAT32,
        ),
        fault(
            "fp16-overflow",
            around(f"{mlp}.c_proj", _overflowing),
            "h.3.mlp.c_proj",
            ["overflow"],
            dtypes=["float16"],
        ),
    ]


def _smollm2() -> list[Fault]:
    attention, norm = "model.layers.15.self_attn", "model.layers.15.input_layernorm"
    both = ["float32", "bfloat16"]
    return [
        Fault(
            "rope-pairing",
            value(f"{attention}.rope.traditional", lambda _: True),
            "activations",
            attention,
            ["position"],
            both,
        ),
        Fault(
            "rope-base",
            value(f"{attention}.rope.base", lambda _: 1e4),
            "activations",
            attention,
            ["position"],
            both,
        ),
        Fault(
            "default-eps", value(f"{norm}.eps", lambda _: 1e-6), "activations", norm, ["eps"], both
        ),
        Fault(
            "gain-shifted",
            value(f"{norm}.weight", lambda w: w + 1),
            "parameters",
            f"{norm}.weight",
            ["offset"],
            both,
        ),
    ]


def _rounded_operands(_: Any, linear: Any, x: Any) -> Any:
    x, weight = (t.astype(mx.bfloat16).astype(x.dtype) for t in (x, linear.weight))
    return x @ weight.T + linear.bias


def _overflowing(correct: Any, _: Any, x: Any) -> Any:
    return correct(x) * 4096 / 4096

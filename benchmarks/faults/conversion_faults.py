"""Ports that fold, merge or quantise what the reference keeps apart or whole."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import torch
from mlx_lm.models import cache, llama
from torch import nn
from torchao import quantization

from benchmarks.faults.model import FLOAT32, Case, Fault, Plant, Subject, planted
from benchmarks.ports import loops
from benchmarks.ports.port import Port

_MLP = "model.layers.0.mlp.up_proj"
Convert = Callable[..., Port]


def cases() -> Iterator[Case]:
    """A fault here is other arguments for the conversion."""
    conversions: list[tuple[str, Convert, dict[str, Any], str, str, str]] = [
        ("dynamic-int8", _dynamic, {"factor": 1.1}, "parameters", f"{_MLP}.weight", "factor"),
        ("torchao-int8", _torchao, {"factor": 1.1}, "parameters", f"{_MLP}.weight", "factor"),
        ("cache", _cached, {"group": 64}, "activations", "model.layers.0.self_attn", "cache"),
        ("folded-norm", _folded, {"eps": 1e-3}, "parameters", "0.weight", "eps"),
        ("merged-adapter", _merged, {"scale": 2.0}, "parameters", "1.weight", "weights"),
        ("position-table", _positioned, {"base": 1e3}, "activations", "*", "weights"),
    ]
    for name, convert, wrong, stage, module, cause in conversions:
        subject = Subject("converted", name, partial(convert, None), partial(_candidate, convert))
        yield Case(subject, "float32")
        plant = partial(dict.__or__, wrong)
        yield from planted(
            subject, [Fault(next(iter(wrong)), plant, stage, module, [cause], FLOAT32)]
        )


def _candidate(convert: Convert, _dtype: str, plant: Plant) -> Port:
    with warnings.catch_warnings(action="ignore"):  # Of torch's older quantisation.
        return convert("converted", **plant({}))


def _dynamic(converted: str | None, factor: float = 1.0) -> Port:
    model = loops.llama()
    if converted:
        model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        layer = model.get_submodule(_MLP)
        codes, scale = layer.weight().int_repr(), layer.weight().q_scale() * factor
        layer.set_weight_bias(torch._make_per_tensor_quantized_tensor(codes, scale, 0), None)
    return Port(model, lambda: model(loops.PROMPT))


def _torchao(converted: str | None, factor: float = 1.0) -> Port:
    model = loops.llama()
    if converted:
        quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
        model.get_submodule(_MLP).weight.scale.mul_(factor)
    return Port(model, lambda: model(loops.PROMPT))


class _Cache(cache.QuantizedKVCache):  # type: ignore[misc]
    """It may read its values back with the first group's scales for a larger group."""

    def __init__(self, group: int) -> None:
        super().__init__(32, 8)
        self._repeats = group // 32

    def update_and_fetch(self, keys: Any, values: Any) -> Any:
        keys, (codes, *scales) = super().update_and_fetch(keys, values)
        shared = (mx.repeat(x[..., :: self._repeats], self._repeats, -1) for x in scales)
        return keys, (codes, *shared)


def _cached(converted: str | None, group: int = 32) -> Port:
    mx.random.seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    model = llama.Model(
        llama.ModelArgs("llama", num_hidden_layers=2, rms_norm_eps=1e-5, vocab_size=40, **sizes)
    )
    caches = [_Cache(group) if converted else cache.KVCache() for _ in model.layers]
    chunks = loops.TEXTS[0], [2], [6]
    return Port(model, lambda: [model(mx.array([chunk]), cache=caches) for chunk in chunks])


def _on_noise(model: Any, *shape: int) -> Port:
    given = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return Port(model, lambda: model(given))


def _folded(converted: str | None, eps: float = 1e-5) -> Port:
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(8, eps).eval()
    norm.running_var.uniform_(0.05, 0.5)
    norm.weight.data.uniform_(0.5, 2)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    if converted:
        model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], norm), nn.Identity()
    return _on_noise(model, 2, 3, 8, 8)


class _Adapted(nn.Linear):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(16, 16)
        self.down, self.up = (nn.Parameter(torch.randn(s) / 4) for s in ((2, 16), (16, 2)))

    def forward(self, x: Any) -> Any:
        return super().forward(x) + x @ self.down.T @ self.up.T


def _merged(converted: str | None, scale: float = 1.0) -> Port:
    torch.manual_seed(0)
    model = nn.Sequential(*(_Adapted() for _ in range(4)))
    for number, layer in enumerate(list(model) if converted else ()):
        model[number] = plain = nn.Linear(16, 16)
        plain.weight.data = (
            layer.weight + (scale if number == 1 else 1) * layer.up @ layer.down
        ).data
        plain.bias = layer.bias
    return _on_noise(model, 5, 16)


class _Positioned(nn.Module):  # type: ignore[misc]
    def __init__(self, base: float, *, is_loaded: bool) -> None:
        super().__init__()
        self.layer = nn.Linear(16, 16)
        table = (torch.arange(12)[:, None] * base ** -torch.linspace(0, 1, 16)).sin()
        self.table = nn.Parameter(table) if is_loaded else None
        self.register_buffer("sines", None if is_loaded else table)

    def forward(self, x: Any) -> Any:
        return self.layer(x + (self.sines if self.table is None else self.table))


def _positioned(converted: str | None, base: float = 1e4) -> Port:
    torch.manual_seed(0)
    return _on_noise(_Positioned(base, is_loaded=not converted), 2, 12, 16)

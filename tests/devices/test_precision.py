"""A recorder says what each call's products round to, and only those are allowed for."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import ml_dtypes
import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn

import tracediff
from benchmarks.ports.port import Port
from benchmarks.ports.replaying import replayed
from tests.devices.emulation import cpu_flag, flag, to_tf32, torch_in_tf32
from tests.toys import after, net, run, tokens
from tracediff.recorder import measured_products
from tracediff.trace.old_formats import with_stated_precision
from tracediff_mlx import hooks as mlx_hooks
from tracediff_mlx import tensors as mlx_tensors
from tracediff_torch.precision import Products

pytestmark = pytest.mark.slow


def to_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def in_two_parts(x):
    return to_bfloat16(x) + to_bfloat16(x - to_bfloat16(x))


@pytest.mark.parametrize(
    ("rounding", "found"),
    [
        (np.asarray, ""),
        (to_tf32, "tfloat32"),
        (lambda x: x.astype(np.float16), "tfloat32"),
        (in_two_parts, "tfloat32"),
        (to_bfloat16, "bfloat16"),
    ],
)
def test_one_product_tells_what_a_device_rounds_to(rounding, found):
    assert measured_products(lambda a, b: rounding(a).astype(np.float32) @ b) == found


def gelu_then_products(variant="none"):
    torch.manual_seed(0)
    return nn.Sequential(nn.GELU(variant), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def rows():
    return torch.randn(16, 64, generator=torch.Generator().manual_seed(1))


def trained(path, model):
    optimizer = torch.optim.AdamW(model.parameters())
    with tracediff.record(path):
        for _ in range(2):
            optimizer.zero_grad()
            model(rows()).square().mean().backward()
            optimizer.step()
    return path


@pytest.mark.parametrize("variant", ["none", "tanh"])
def test_tf32_passes_and_a_wrong_gelu_outside_the_products_fails(tmp_path, monkeypatch, variant):
    reference = trained(tmp_path / "a", gelu_then_products())
    with torch_in_tf32(monkeypatch):
        report = tracediff.compare(reference, trained(tmp_path / "b", gelu_then_products(variant)))
    assert report.passed == (variant == "none"), report
    assert report.passed or report.first_divergence.reference == "0"
    text = " ".join(str(report).split())
    assert "rounds float32 products to TF32" in text and "precision to 'highest'" in text


@pytest.mark.parametrize(("spoiled", "passes"), [(None, True), (1, False)])
def test_a_flag_around_one_layer_counts_for_that_layer_alone(
    tmp_path, monkeypatch, spoiled, passes
):
    reference, model = run(tmp_path / "a", gelu_then_products(), rows()), gelu_then_products()
    flags = torch.backends.mkldnn.matmul
    after(model[2], lambda y: setattr(flags, "fp32_precision", "tf32"))
    if spoiled:
        after(model[spoiled], lambda y: y.half().float())
    with torch_in_tf32(monkeypatch), cpu_flag("ieee"):
        candidate = tracediff.open(run(tmp_path / "b", model, rows()))
    assert [call.path for call in candidate.calls.values() if call.products] == ["3"]
    assert tracediff.compare(reference, candidate).passed == passes


def test_a_flag_that_the_device_ignores_allows_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.double().mm(b.double()).float())
    with cpu_flag("tf32"):
        trace = tracediff.open(run(tmp_path / "t", net()))
    assert not (trace.notes or any(call.products for call in trace.calls.values()))


def test_the_cpus_own_medium_precision_passes(tmp_path):
    """A CPU with bfloat16 instructions really rounds; any other stays exact."""
    reference = run(tmp_path / "a", gelu_then_products(), rows())
    with cpu_flag("bf16"):
        assert tracediff.compare(
            reference, run(tmp_path / "b", gelu_then_products(), rows())
        ).passed


def test_logged_products_are_allowed_for(tmp_path, monkeypatch):
    def logged(name):
        with tracediff.record(tmp_path / name):
            tracediff.log("gram", rows() @ rows().T)
        return tmp_path / name

    reference = logged("a")
    with torch_in_tf32(monkeypatch):
        candidate = tracediff.open(logged("b"))
    assert tracediff.compare(reference, candidate).passed
    assert tracediff.compare(reference, replace(candidate, environment={})).verdict == "fail"


@pytest.mark.parametrize(("operation", "other"), [("conv", "rnn"), ("rnn", "conv")])
def test_cudnn_has_a_flag_for_convolutions_and_one_for_recurrences(monkeypatch, operation, other):
    modules = {"conv": nn.Conv1d(2, 2, 1), "rnn": nn.LSTM(2, 2), "product": nn.Linear(2, 2)}
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    products = Products(lambda _: None)
    cudnn = torch.backends.cudnn
    with flag(getattr(cudnn, operation), "tf32"), flag(getattr(cudnn, other), "ieee"):
        assert [name for name, x in modules.items() if products.of_module(x)] == [operation]


@pytest.mark.parametrize(
    ("shape", "rounds"),
    [((64, 1, 4), True), ((8, 8, 3, 3), True), ((8, 64, 32), False), ((1, 50, 64), False)],
)
def test_only_a_weight_that_may_be_a_filter_is_taken_to_go_to_cudnn(monkeypatch, shape, rounds):
    monkeypatch.setattr(Products, "_measure", lambda *_: "")
    operand = SimpleNamespace(device=torch.device("cuda"), is_cuda=True)
    with flag(torch.backends.cudnn.conv, "tf32"):
        assert bool(Products(lambda _: None).of(operand, [torch.empty(shape)])) == rounds


def test_an_upcast_is_still_allowed_the_tf32_that_it_could_not_turn_off(tmp_path, monkeypatch):
    def build():
        model = net()
        after(model.head, lambda y: (y.view(torch.int32) & ~0x1FFF).view(torch.float32))
        return Port(model, lambda: model(tokens()))

    reference = run(tmp_path / "a", net())
    assert not tracediff.compare(reference, replayed(reference, build, tmp_path / "b", upcast=True))
    monkeypatch.setattr(Products, "of_module", lambda _, x: "tfloat32" * (type(x) is nn.Linear))
    assert tracediff.compare(reference, replayed(reference, build, tmp_path / "c", upcast=True))


def test_an_upcast_turns_off_the_rounding_of_jaxs_products(tmp_path):
    x = rows().numpy()
    weights = InFlax().init(jax.random.key(0), x)
    port = Port(InFlax(), lambda: InFlax().apply(weights, x))
    with tracediff.record(tmp_path / "a"):
        port.run()
    jax.config.update("jax_default_matmul_precision", "F16_F16_F16")
    try:
        path = replayed(tmp_path / "a", lambda: port, tmp_path / "b", upcast=True)
    finally:
        jax.config.update("jax_default_matmul_precision", None)
    assert not any(call.products for call in tracediff.open(path).calls.values())
    assert tracediff.compare(tmp_path / "a", path).passed


def test_autocast_on_a_device_that_a_package_adds(tmp_path):
    code = f"""
import torch, tracediff
torch.utils.rename_privateuse1_backend("neuron")
torch.set_autocast_enabled("neuron", True)
torch.set_autocast_dtype("neuron", torch.bfloat16)
with tracediff.record({str(tmp_path / "t")!r}):
    torch.nn.Tanh()(torch.ones(2))
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ)
    assert tracediff.open(tmp_path / "t").calls[0].precision == "bfloat16"


class InFlax(linen.Module):
    approximate: bool = False

    @linen.compact
    def __call__(self, x):
        return linen.Dense(64)(linen.tanh(linen.Dense(64)(Gelu(self.approximate)(x))))


class Gelu(linen.Module):
    approximate: bool

    def __call__(self, x):
        return linen.gelu(x, self.approximate)


@pytest.mark.parametrize("approximate", [False, True])
def test_a_preset_of_jaxs(tmp_path, approximate):
    x = rows().numpy()
    weights = InFlax().init(jax.random.key(0), x)
    with tracediff.record(tmp_path / "a"):
        jax.jit(InFlax().apply)(weights, x)
    with tracediff.record(tmp_path / "b"), jax.default_matmul_precision("F16_F16_F16"):
        jax.jit(InFlax(approximate).apply)(weights, x)
    candidate = tracediff.open(tmp_path / "b")
    assert {call.products for call in candidate.calls.values()} == {"tfloat32"}
    assert tracediff.compare(tmp_path / "a", candidate).passed != approximate


def test_jaxs_products_are_measured_under_a_named_axis(tmp_path):
    x = rows().numpy()
    weights = InFlax().init(jax.random.key(0), x)
    with tracediff.record(tmp_path / "a"), jax.default_matmul_precision("F16_F16_F16"):
        jax.jit(jax.vmap(InFlax().apply, (None, 0), axis_name="batch"))(weights, x)
    assert {call.products for call in tracediff.open(tmp_path / "a").calls.values()} == {"tfloat32"}


@pytest.mark.parametrize("variant", ["none", "tanh"])
def test_mlx_on_a_gpu_that_uses_tf32(tmp_path, monkeypatch, variant):
    source = gelu_then_products()
    layers = mlx.nn.GELU(variant), mlx.nn.Linear(64, 64), mlx.nn.Tanh(), mlx.nn.Linear(64, 64)
    model = mlx.nn.Sequential(*layers)
    model.load_weights(
        [(f"layers.{k}", mx.array(x.numpy())) for k, x in source.state_dict().items()]
    )

    def product(a, b):
        return mx.array(to_tf32(a) @ to_tf32(b))

    monkeypatch.setattr(mlx_tensors, "is_on_gpu", lambda: True)
    monkeypatch.setattr(mx.array, "__matmul__", product)
    monkeypatch.setattr(mx, "addmm", lambda c, a, b: c + product(a, b))
    with tracediff.record(tmp_path / "b"):
        model(mx.array(rows().numpy()))
    report = tracediff.compare(run(tmp_path / "a", source, rows()), tmp_path / "b")
    assert report.passed == (variant == "none"), report
    assert "MLX_ENABLE_TF32=0" in str(report)


@pytest.mark.parametrize("is_metal", [False, True])
def test_metals_fast_sine_in_rope(tmp_path, monkeypatch, is_metal):
    x, exact = mx.array(rows().numpy())[None], mx.fast.rope
    with tracediff.record(tmp_path / "a"):
        mlx.nn.RoPE(64)(x)
    monkeypatch.setattr(mx.fast, "rope", lambda *a, **k: exact(*a, **k) + 2.0**-13 * x)
    monkeypatch.setattr(mlx_hooks, "is_on_gpu", lambda: is_metal)
    monkeypatch.setattr(mx, "metal", SimpleNamespace(is_available=lambda: True))
    with tracediff.record(tmp_path / "b"):
        mlx.nn.RoPE(64)(x)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").passed == is_metal


@pytest.mark.parametrize(
    ("environment", "passes"),
    [
        ({"devices": ["cuda:0 H100"], "float32_matmul_precision": "high"}, True),
        ({"devices": ["cuda:0 H100"], "float32_matmul_precision": "highest"}, False),
        ({"devices": ["cuda:0 H100"], "cudnn_allow_tf32": True}, False),
        ({"devices": ["cpu"], "float32_matmul_precision": "high"}, False),
        ({"jax_devices": ["NVIDIA H100"], "jax_default_matmul_precision": None}, True),
        ({"jax_devices": ["NVIDIA H100"], "jax_default_matmul_precision": "highest"}, False),
        ({"jax_devices": ["cpu"], "jax_default_matmul_precision": None}, False),
    ],
)
def test_the_flags_in_a_trace_of_format_1(tmp_path, environment, passes):
    model = net()
    after(model.blocks[0].up, lambda y: y.half().float())
    old = replace(tracediff.open(run(tmp_path / "b", model, tokens())), environment=environment)
    assert (
        tracediff.compare(run(tmp_path / "a", net()), with_stated_precision(old)).passed is passes
    )

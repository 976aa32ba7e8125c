"""What recording meets only on an accelerator, with the real library where that runs on a CPU."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn

import tracediff
from tests.toys import net, run, tokens
from tracediff_torch import tensors

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("to_disk", [False, True])
def test_weights_that_accelerate_has_offloaded(tmp_path, to_disk):
    import accelerate

    def offloaded(model, name):
        if to_disk:
            accelerate.disk_offload(model, tmp_path / f"{name}-weights", "cpu")
        else:
            accelerate.cpu_offload(model, "cpu")
        assert model.head.weight.is_meta
        return run(tmp_path / name, model)

    reference, wrong = run(tmp_path / "reference", net()), net()
    wrong.blocks[1].up.weight.data *= 1.01
    right = tracediff.open(offloaded(net(), "right"))
    assert tracediff.compare(reference, right).passed and not right.notes
    first = tracediff.compare(reference, offloaded(wrong, "wrong")).first_divergence
    assert first.reference == "blocks.1.up.weight"


def test_an_offloaded_model_that_holds_a_sequential(tmp_path):
    import accelerate

    def model():
        inner = nn.Sequential(net(depth=1), nn.Linear(40, 4))
        return nn.Sequential(inner, nn.Linear(4, 4))

    offloaded = run(tmp_path / "b", accelerate.cpu_offload(model(), "cpu"))
    assert tracediff.compare(run(tmp_path / "a", model()), offloaded, strict=True).passed


TYPES = {"nf4": "decoded4", "fp4": "decoded3", "int8": "qint8"}


@pytest.mark.parametrize("kind", TYPES)
def test_the_packed_weights_of_bitsandbytes(tmp_path, kind):
    def layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 64))

    def quantized(model, name):
        import bitsandbytes

        for place in (0, 2):
            sizes = model[place].in_features, model[place].out_features
            if kind == "int8":
                layer = bitsandbytes.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
            else:
                layer = bitsandbytes.nn.Linear4bit(*sizes, quant_type=kind)
            layer.load_state_dict(model[place].state_dict())
            model[place] = layer.to("cpu")
        return run(tmp_path / name, model, x)

    x, wrong = torch.randn(8, 128, generator=torch.Generator().manual_seed(1)), layers()
    wrong[2].weight.data *= 1.5
    with warnings.catch_warnings(action="ignore"):
        right, wrong = quantized(layers(), "right"), quantized(wrong, "wrong")
    reference = run(tmp_path / "reference", layers(), x)
    weight = next(entry for entry in tracediff.open(right) if entry.name == "2.weight")
    assert (weight.shape, weight.dtype) == ((64, 128), TYPES[kind])
    report = tracediff.compare(reference, right)
    assert report.passed, report
    assert tracediff.compare(reference, wrong).first_divergence.reference == "2.weight"


class InThreads(nn.DataParallel):
    """What DataParallel does with two GPUs."""

    def forward(self, x):
        replicas = [self.replica(self.module) for _ in range(2)]
        with ThreadPoolExecutor(2) as threads:
            return torch.cat(list(threads.map(lambda m, x: m(x), replicas, x.chunk(2))))

    def replica(self, module):
        copy = module._replicate_for_data_parallel()
        copy._modules = {name: self.replica(child) for name, child in module._modules.items()}
        for name, weight in module._parameters.items():
            setattr(copy, name, weight * 1)
        return copy


@pytest.mark.parametrize("is_right", [True, False])
def test_the_replicas_of_data_parallel(tmp_path, is_right):
    model = net()
    if not is_right:
        model.blocks[1].function = nn.functional.silu
    for name, own in (("a", net()), ("b", InThreads(model))):
        optimizer = torch.optim.SGD(own.parameters(), 0.1)
        with tracediff.record(tmp_path / name):
            for seed in range(2):
                optimizer.zero_grad()
                own(tokens(4, seed=seed)).square().mean().backward()
                optimizer.step()
    report = tracediff.compare(tmp_path / "a", tmp_path / "b")
    assert report.passed == is_right, report
    assert is_right or report.first_divergence.reference == "blocks.1"


def test_a_draw_from_another_devices_generator_is_seen(monkeypatch):
    own, state = tensors.TorchTensors(lambda: None, None, None), torch.zeros(1)
    own._devices.add(torch.device("mps"))
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda _: state)
    before = own.random_state()
    state += 1
    assert own.random_state() != before


def test_a_replay_puts_no_float64_on_the_device(monkeypatch):
    moved, to = [], torch.Tensor.to

    def watched(tensor, target):
        moved.extend([tensor.dtype] * isinstance(target, torch.device))
        return to(tensor, target)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    tensors.TorchTensors(lambda: None, None, None).substitute(torch.zeros(2), np.ones(2), None)
    assert moved == [torch.float32]


def without_callbacks(monkeypatch):
    """As on Neuron, where the operation has no lowering."""
    from jax._src import callback

    def refuse(*_, **__):
        raise NotImplementedError("no host callbacks")

    monkeypatch.setattr(callback, "emit_python_callback", refuse)


def test_a_jax_back_end_with_no_callbacks_runs_on_and_says_what_to_do(tmp_path, monkeypatch):
    model, x = linen.Dense(4), np.ones((2, 3), np.float32)
    weights = model.init(jax.random.key(0), x)
    without_callbacks(monkeypatch)
    refusal = pytest.raises(tracediff.TracediffError, match="JAX_DISABLE_JIT=1")
    with refusal, tracediff.record(tmp_path / "compiled"):
        result = jax.jit(model.apply)(weights, x)
    np.testing.assert_allclose(result, model.apply(weights, x), rtol=1e-6)
    with tracediff.record(tmp_path / "eager"), jax.disable_jit():
        jax.jit(jax.grad(lambda own: model.apply(own, x).sum()))(weights)
    assert {"logits", "gradients"} <= {entry.stage for entry in tracediff.open(tmp_path / "eager")}


def test_on_a_gpu_no_slice_goes_straight_into_a_callback(tmp_path, monkeypatch):
    """XLA's compiler for GPUs aborts the process on one."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    second_row = jax.jit(lambda x: tracediff.log("row", x[1]))
    x = np.arange(128, dtype=np.float32).reshape(2, 64)
    with tracediff.record(tmp_path / "t"):
        assert "optimization_barrier" in second_row.lower(x).as_text()
        second_row(x)
    (row,) = tracediff.open(tmp_path / "t")
    np.testing.assert_array_equal(row.read(), x[1])


def test_the_cpu_stays_among_jaxs_platforms(tmp_path):
    (script := tmp_path / "s.py").write_text(
        "import jax, numpy, tracediff\nprint(jax.config.jax_platforms)\n"
        "jax.config.update('jax_platforms', 'cpu')\ntracediff.log('x', numpy.ones(1))"
    )
    command = [sys.executable, "-m", "tracediff", "record", "-o", tmp_path / "t", script]
    printed = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": "cuda"}, capture_output=True
    )
    assert printed.stdout == b"cuda,cpu\n"

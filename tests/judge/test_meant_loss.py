"""Quantised activations and caches may cost what their format must, and no more."""

import copy

import mlx.core as mx
import pytest
import torch
from mlx_lm.models import cache, llama
from torch import nn
from torchao import quantization as ao

import tracediff
from tests.toys import after, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(deprecated|Please use quant_min)"),
]
GIVEN = torch.randn(4, 9, 64, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 4, 64)


def mlp():
    torch.manual_seed(0)
    layers = (m for _ in range(3) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()))
    return nn.Sequential(*layers).eval()


def with_torchao(config):
    def quantized(model):
        ao.quantize_(model := copy.deepcopy(model), config)
        return model

    return quantized


QUANTIZERS = {
    "dynamic": lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
    "torchao int8": with_torchao(ao.Int8DynamicActivationInt8WeightConfig()),
    "torchao intx": with_torchao(ao.Int8DynamicActivationIntxWeightConfig()),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_quantised_activations_pass_and_say_what_they_cost(tmp_path, name):
    ours, model = run(tmp_path / "a", mlp(), GIVEN), QUANTIZERS[name](mlp())
    theirs = run(tmp_path / "b", model, GIVEN)
    assert tracediff.compare(theirs, ours).passed
    report = tracediff.compare(ours, theirs)
    assert report.passed
    assert "output is off by" in str(report)
    assert "most is added by" in str(report)
    after(model[3], lambda y: y * 1.2)
    assert (
        tracediff.compare(ours, run(tmp_path / "c", model, GIVEN)).first_divergence.reference == "3"
    )


@pytest.mark.parametrize(("factor", "shift"), [(1.1, 0), (1.0, 8)], ids=["scale", "zero point"])
def test_a_wrong_quantiser_inside_such_a_model_fails(tmp_path, factor, shift):
    model = QUANTIZERS["dynamic"](mlp())
    weight = model[3].weight()
    wrong = torch._make_per_tensor_quantized_tensor(
        weight.int_repr(), weight.q_scale() * factor, shift
    )
    model[3].set_weight_bias(wrong, model[3].bias())
    traces = run(tmp_path / "a", mlp(), GIVEN), run(tmp_path / "b", model, GIVEN)
    first = tracediff.compare(*traces).first_divergence
    assert (first.reference, first.kind) == ("3.weight", "offset" if shift else "factor")


def decoded(path, make_cache):
    mx.random.seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    model = llama.Model(
        llama.ModelArgs("llama", num_hidden_layers=2, rms_norm_eps=1e-5, vocab_size=50, **sizes)
    )
    caches = [make_cache() for _ in model.layers]
    with tracediff.record(path):
        for tokens in ([[3, 1, 4, 1, 5, 9]], [[2]], [[6]]):
            model(mx.array(tokens), cache=caches)
    return path


class Misread(cache.QuantizedKVCache):
    def update_and_fetch(self, keys, values):
        keys, (codes, scales, biases) = super().update_and_fetch(keys, values)
        return keys, (codes, scales, biases * 0)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_cache(tmp_path, bits):
    ours = decoded(tmp_path / "a", cache.KVCache)
    right = decoded(tmp_path / "b", lambda: cache.QuantizedKVCache(32, bits))
    assert tracediff.compare(ours, right).passed
    wrong = decoded(tmp_path / "c", lambda: Misread(32, bits))
    assert tracediff.compare(ours, wrong).first_divergence.reference == "model.layers.0.self_attn"


def test_an_input_that_each_side_computes_may_differ_by_rounding(tmp_path):
    sound = torch.randn(4000, generator=torch.Generator().manual_seed(0)).cumsum(0)

    def spectrogram(dtype, hop=100):
        window = torch.hann_window(126, dtype=dtype)
        spectrum = torch.stft(sound.to(dtype), 126, hop, window=window, return_complex=True)
        return spectrum.abs().square().log10().float().T[:30]

    ours = run(tmp_path / "a", mlp(), spectrogram(torch.float64))
    assert tracediff.compare(ours, run(tmp_path / "b", mlp(), spectrogram(torch.float32))).passed
    wrong = run(tmp_path / "c", mlp(), spectrogram(torch.float32, 101))
    assert tracediff.compare(ours, wrong).first_divergence.stage == "inputs"


def test_a_fault_cannot_raise_its_own_allowance_from_token_to_token(tmp_path):
    def run(path, factors):
        model = QUANTIZERS["dynamic"](mlp()) if factors else mlp()
        after(model[4], lambda y: y * factors.pop(0) if factors else y)
        with tracediff.record(path):
            for row in GIVEN:
                model(row)
        return path

    creeping = run(tmp_path / "b", [1.05, 1.15, 1.4, 2.0])
    assert tracediff.compare(run(tmp_path / "a", []), creeping).first_divergence.reference == "4"

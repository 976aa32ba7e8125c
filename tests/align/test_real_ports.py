"""The alignment benchmark's cases, which are mostly code that others wrote."""

import pytest

import tracediff
from benchmarks.alignment.cases import CASES
from benchmarks.alignment.scoring import scores
from benchmarks.ports import decoders
from benchmarks.ports.port import edit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES)
def test_all_is_paired_and_nothing_wrongly(tmp_path, case):
    for variant, score in scores(case, tmp_path).items():
        assert score.counterparts > 100
        assert (variant, score.missed, score.wrong) == (variant, [], [])


def use_exact_gelu(model):
    for layer in model.layers:
        edit(layer.mlp, "nn.gelu_approx", "nn.gelu")


def apply_the_window(model):
    for layer in model.layers[::2]:
        edit(layer.self_attn, "B, L, D = x.shape", "B, L, D = x.shape; mask = mx.triu(mask, -4)")


@pytest.mark.parametrize(
    ("architecture", "settings", "blamed", "evidence", "fix"),
    [
        (
            "gpt_neox",
            {"hidden_act": "gelu"},
            "gpt_neox.layers.0.mlp",
            "approximate GELU",
            use_exact_gelu,
        ),
        (
            "gemma2",
            {"sliding_window": 5},
            "model.layers.0.self_attn",
            "first 5 positions",
            apply_the_window,
        ),
    ],
)
def test_a_real_difference_is_found_and_goes_when_it_is_fixed(
    tmp_path, architecture, settings, blamed, evidence, fix
):
    checkpoint = decoders.random_checkpoint(tmp_path / "checkpoint", architecture, **settings)
    reference = decoders.in_torch(checkpoint, decoders.random_tokens()).record(tmp_path / "a")
    port = decoders.in_mlx(checkpoint, decoders.random_tokens())
    first = tracediff.compare(reference, port.record(tmp_path / "b")).first_divergence
    assert first.reference == blamed
    assert evidence in first.evidence
    fix(port.model)
    assert tracediff.compare(reference, port.record(tmp_path / "b")).passed

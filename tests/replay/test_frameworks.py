"""Every framework's trace, replayed into every other's training script."""

from itertools import permutations

import pytest

import tracediff
from benchmarks.faults.plants import text
from benchmarks.ports import training
from benchmarks.ports.replaying import replayed

pytestmark = pytest.mark.slow

GELU_VARIANT = {
    "torch": ("nn.GELU()", "nn.GELU('tanh')"),
    "mlx": ("nn.gelu(", "nn.gelu_approx("),
    "flax": ("approximate=False", "approximate=True"),
}


def port(framework, *edits, dtype="float32", steps=2):
    return lambda: training.from_source(
        text(*edits)(training.script(framework, dtype, steps=steps))
    )


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    return {
        name: port(name)().record(folder / name, activation_grads=True) for name in GELU_VARIANT
    }


def divergences(reference, candidate):
    found = tracediff.compare(reference, candidate).to_dict()["divergences"]
    return [(item["stage"], item["candidate"], item["kind"]) for item in found]


@pytest.mark.parametrize(("reference", "candidate"), list(permutations(GELU_VARIANT, 2)))
def test_a_correct_port_passes_in_isolation(references, tmp_path, reference, candidate):
    path = replayed(references[reference], port(candidate), tmp_path / "t", isolate=True)
    report = tracediff.compare(references[reference], path)
    assert report.passed, report
    fed = {str(entry.role) for entry in tracediff.open(path) if entry.fed}
    assert fed == {"input", "output", "output_gradient", "gradient", "state", "parameter"}


@pytest.mark.parametrize(
    ("reference", "candidate"), [("mlx", "torch"), ("flax", "mlx"), ("torch", "flax")]
)
def test_upcast_finds_a_gelu_variant_in_bfloat16(references, tmp_path, reference, candidate):
    faulty = port(candidate, *GELU_VARIANT[candidate], dtype="bfloat16")
    assert tracediff.compare(
        references[reference], faulty().record(tmp_path / "free", activation_grads=True)
    ).passed
    replayed(references[reference], faulty, tmp_path / "faulty", isolate=True, upcast=True)
    found = divergences(references[reference], tmp_path / "faulty")
    assert [(stage, kind) for stage, _, kind in found] == [("activations", "activation")] * 2
    lines = tracediff.compare(references[reference], tmp_path / "faulty").first_divergence.lines
    assert ("mlp" if candidate == "torch" else "gelu") in lines.candidate[0].text
    correct = port(candidate, dtype="bfloat16")
    replayed(references[reference], correct, tmp_path / "correct", isolate=True, upcast=True)
    report = tracediff.compare(references[reference], tmp_path / "correct")
    assert report.passed, report
    assert "the logic agrees in float32" in str(report)


@pytest.mark.parametrize("candidate", ["mlx", "flax"])
def test_weights_makes_two_random_models_comparable(references, tmp_path, candidate):
    reference = references["flax" if candidate == "mlx" else "mlx"]
    other = port(candidate, "first_weights(0)", "first_weights(5)")
    assert tracediff.compare(reference, other().record(tmp_path / "free")).verdict == "fail"
    report = tracediff.compare(reference, replayed(reference, other, tmp_path / "t", weights=True))
    assert report.passed, report


def test_faults_in_the_forward_pass_the_backward_pass_and_the_optimizer_are_told_apart(
    references, tmp_path
):
    faulty = port(
        "mlx",
        *("self.out_proj(self.ln(x))", "self.out_proj(1.1 * self.ln(x))"),
        *(
            "self.linear1(self.ln2(x))",
            "self.linear1(((h := self.ln2(x)) + mx.stop_gradient(h)) / 2)",
        ),
        *("bias_correction=True", "bias_correction=False"),
    )
    found = divergences(
        references["torch"], replayed(references["torch"], faulty, tmp_path / "t", isolate=True)
    )
    assert [item for item in found if item[0] != "updates"] == [
        ("activations", "LanguageModel", "factor"),
        ("gradients", "layers.1", "factor"),
        ("gradients", "layers.0", "factor"),
    ]
    assert found[3][::2] == ("updates", "optimizer")

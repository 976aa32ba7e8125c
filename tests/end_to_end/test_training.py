"""One transformer, written three times and trained for five steps."""

import re
from itertools import combinations

import pytest

import tracediff
from benchmarks.faults.plants import text
from benchmarks.ports import training
from tracediff.align.map_file import map_file
from tracediff.config.settings import Config
from tracediff.pipeline import aligned

pytestmark = pytest.mark.slow

FRAMEWORKS = ("torch", "mlx", "flax")
STAGES = {
    "inputs",
    "parameters",
    "activations",
    "logits",
    "loss",
    "gradients",
    "optimizer",
    "updates",
}
LOST_UPDATE = """kept = model.out_proj.weight
    optimizer.update(model, grads)
    model.out_proj.weight = kept"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    ports = {name: training.from_source(training.script(name)) for name in FRAMEWORKS}
    return {name: port.record(folder / name, steps="all") for name, port in ports.items()}


def recorded(path, framework, *edits, dtype="float32", steps=5, **options):
    source = text(*edits)(training.script(framework, dtype, steps=steps))
    return training.from_source(source).record(path, **options)


@pytest.mark.parametrize(("reference", "candidate"), list(combinations(FRAMEWORKS, 2)))
def test_every_stage_of_every_step_agrees_with_no_map(traces, reference, candidate):
    report = tracediff.compare(traces[reference], traces[candidate]).to_dict()
    assert report["verdict"] == "pass"
    assert {(t["step"], t["stage"]) for t in report["tensors"]} == {
        (n, s) for n in range(5) for s in STAGES
    }
    assert {item["stage"] for item in report["unpaired"]} <= {"activations"}
    assert [row["step"] for row in report["drift"]] == [0, 1, 2, 3, 4]


def test_only_the_key_bias_is_excused(traces):
    tensors = tracediff.compare(traces["mlx"], traces["flax"]).to_dict()["tensors"]
    excused = {re.sub(r"\d|:.*", "", t["reference"]) for t in tensors if t["status"] == "excused"}
    assert excused == {"layers..attention.key_proj.bias"}


@pytest.mark.parametrize(
    ("framework", "edit", "stage", "blamed", "cause"),
    [
        ("mlx", (", bias_correction=True", ""), "updates", "", "bias correction"),
        ("flax", (", weight_decay=task.WEIGHT_DECAY", ""), "updates", "", "weight decay"),
        ("mlx", ('"mean"', '"sum"'), "loss", "loss", "a sum on one side .* over 72"),
        (
            "flax",
            ("(nn.gelu(hidden,", "(nn.gelu(jax.lax.stop_gradient(hidden),"),
            "gradients",
            "blocks.1.mlp.0",
            "a stopped gradient",
        ),
        ("mlx", ("optimizer.update(model, grads)", LOST_UPDATE), "updates", "head.weight", "lost"),
        (
            "mlx",
            ("correction=True", "correction=True, betas=[0.9, 0.99]"),
            "optimizer",
            "",
            "beta2",
        ),
    ],
)
def test_a_fault_fails_in_its_own_stage(traces, tmp_path, framework, edit, stage, blamed, cause):
    report = tracediff.compare(traces["torch"], recorded(tmp_path / "t", framework, *edit, steps=2))
    first = report.first_divergence
    assert (report.verdict, first.stage, first.step) == ("fail", stage, 0)
    assert first.reference.startswith(blamed)
    assert re.search(cause, first.cause)


def test_an_update_is_judged_though_it_hides_under_the_parameters_tolerance(tmp_path):
    slow = "task.LEARNING_RATE", "1e-6"
    reference = recorded(tmp_path / "a", "torch", *slow, steps=1)
    candidate = recorded(tmp_path / "b", "mlx", *slow, ", bias_correction=True", "", steps=1)
    report = tracediff.compare(reference, candidate, tol="parameters:atol=1e-5")
    assert report.first_divergence.stage == "updates"
    assert "update is 3.1" in report.first_divergence.evidence
    assert tracediff.compare(reference, candidate, tol="updates:rel_l2=1e-2").verdict == "fail"


def test_a_step_counter_is_exact_whatever_the_tolerance(traces, tmp_path):
    ahead = recorded(
        tmp_path / "t",
        "mlx",
        "loss_and_grads =",
        "optimizer.state['step'] += 1\nloss_and_grads =",
        steps=1,
    )
    first = tracediff.compare(traces["torch"], ahead, tol="all:atol=10").first_divergence
    assert (first.stage, first.reference) == ("optimizer", "step")


@pytest.mark.parametrize(("framework", "dtype"), [("mlx", "bfloat16"), ("torch", "float16")])
def test_half_precision_training_passes(traces, tmp_path, framework, dtype):
    candidate = training.from_source(training.script(framework, dtype))
    assert tracediff.compare(traces["torch"], candidate.record(tmp_path / "t", steps="all")).passed


def test_drift_passes_but_a_schedule_that_parts_later_fails(tmp_path):
    fast = "task.LEARNING_RATE", "1e-2"
    reference = recorded(tmp_path / "a", "torch", *fast, steps=60)
    assert tracediff.compare(reference, recorded(tmp_path / "b", "mlx", *fast, steps=60)).passed
    decay = "task.LEARNING_RATE", "lambda n: mx.where(n < 30, 1e-2, 1e-3)"
    first = tracediff.compare(
        reference, recorded(tmp_path / "c", "mlx", *decay, steps=60)
    ).first_divergence
    assert (first.reference, first.step) == ("lr", 30)


def test_activation_gradients_blame_the_code_between_two_modules(tmp_path):
    reference = recorded(tmp_path / "a", "torch", steps=1, activation_grads=True)
    correct = recorded(tmp_path / "b", "mlx", steps=1, activation_grads=True)
    assert tracediff.compare(reference, correct).passed
    halved = (
        "nn.gelu(self.linear1(self.ln2(x)))",
        "nn.gelu(((h := self.linear1(self.ln2(x))) + mx.stop_gradient(h)) / 2)",
    )
    faulty = recorded(tmp_path / "c", "mlx", *halved, steps=1, activation_grads=True)
    first = tracediff.compare(reference, faulty).first_divergence
    assert (first.stage, first.candidate, first.kind) == ("gradients", "layers.1", "factor")


@pytest.mark.parametrize(("reference", "candidate"), [("torch", "flax"), ("mlx", "torch")])
def test_the_written_map_is_short_and_gives_the_same_pairs(traces, tmp_path, reference, candidate):
    sides = traces[reference], traces[candidate]
    written = map_file(aligned(*sides, Config()))
    (tmp_path / "map.toml").write_text(written)
    inferred = tracediff.compare(*sides).to_dict()
    by_hand = tracediff.compare(*sides, config=tmp_path / "map.toml").to_dict()
    assert (by_hand["tensors"], by_hand["notes"]) == (inferred["tensors"], inferred["notes"])
    assert not re.search(r'"(blocks|layers)\.\d', written)

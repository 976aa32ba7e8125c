"""Other people's dumps, on either side."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import tracediff
from tests.toys import logged

RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.standard_normal((8, 8), np.float32) for name in ("a.weight", "b.weight")}
STEP = {
    "logits": RANDOM.standard_normal((4, 20), np.float32),
    "loss": np.float32(2.5),
    "parameters/fc.weight": RANDOM.standard_normal((6, 20), np.float32),
    "gradients/fc.weight": RANDOM.standard_normal((6, 20), np.float32),
    "exp_avg/fc.weight": RANDOM.standard_normal((6, 20), np.float32),
    "optimizer_steps": np.float32(1000000),
}


def saved(path, tensors):
    np.savez(path, **tensors) if path.suffix == ".npz" else save_file(tensors, path)
    return path


@pytest.mark.parametrize(
    ("key", "factor", "stage"),
    [
        ("logits", 1 + 1e-6, None),
        ("logits", 1.001, "logits"),
        ("loss", 1.001, "loss"),
        ("gradients/fc.weight", 1.01, "gradients"),
        ("exp_avg/fc.weight", 1.01, "optimizer"),
        ("optimizer_steps", 1 + 1e-6, "optimizer"),
    ],
)
def test_a_training_step_in_two_npz_files(tmp_path, key, factor, stage):
    changed = STEP | {key: STEP[key] * np.float32(factor)}
    report = tracediff.compare(saved(tmp_path / "a.npz", STEP), saved(tmp_path / "b.npz", changed))
    assert (report.first_divergence and report.first_divergence.stage) == stage
    assert report.passed == (stage is None)


def test_a_dump_pairs_with_a_recording(tmp_path):
    recording = logged(tmp_path / "trace", "logits", logits=STEP["logits"])
    assert tracediff.compare(
        saved(tmp_path / "a.npz", {"logits": STEP["logits"]}), recording
    ).passed


@pytest.mark.parametrize(
    ("candidate", "passes"),
    [
        (WEIGHTS, True),
        (WEIGHTS | {"b.weight": np.nextafter(WEIGHTS["b.weight"], 9)}, False),
        (WEIGHTS | {"b.weight": WEIGHTS["b.weight"].T.copy()}, False),
        (WEIGHTS | {"b.weight": WEIGHTS["b.weight"].astype(np.float64)}, False),
        (dict(zip(WEIGHTS, reversed(WEIGHTS.values()), strict=True)), False),
        ({"a.weight": WEIGHTS["a.weight"], "c.weight": WEIGHTS["b.weight"]}, False),
        ({f"model.{name}": weight for name, weight in WEIGHTS.items()}, False),
        (WEIGHTS | {"c.weight": 2 * WEIGHTS["b.weight"]}, False),
    ],
    ids=["same", "one bit", "transposed", "widened", "swapped", "renamed", "prefixed", "extra"],
)
def test_a_round_trip_needs_the_same_keys_and_bits(tmp_path, candidate, passes):
    files = saved(tmp_path / "a.safetensors", WEIGHTS), saved(tmp_path / "b.npz", candidate)
    assert tracediff.compare(*files, tol="parameters:exact=true").passed is passes


def test_the_config_sets_stages_and_maps_names(tmp_path):
    scores = STEP["logits"]
    ours = {"scores": scores, "h.0.qkv": np.hstack([scores, 2 * scores]), "debug": scores}
    theirs = {"out": scores.T.copy(), "layer_1/q": scores, "layer_1/k": 2 * scores}
    (tmp_path / "map.toml").write_text("""
        ignore = ["debug"]
        stages = { scores = "logits", out = "logits" }
        [[pair]]
        reference = "scores"
        candidate = "out"
        candidate_layout = [{ permute = [1, 0] }]
        [[pair]]
        reference = "h.{n}.qkv"
        candidate = "layer_{n+1}/q"
        reference_layout = [{ slice = [1, 0, 20] }]
        [[pair]]
        reference = "h.{n}.qkv"
        candidate = "layer_{n+1}/k"
        reference_layout = [{ reshape = [4, 2, 20] }, { slice = [1, 1, 2] }, { reshape = [4, 20] }]
        [[pair]]
        reference = "misspelt"
    """)
    files = saved(tmp_path / "a.npz", ours), saved(tmp_path / "b.npz", theirs)
    report = tracediff.compare(*files, config=tmp_path / "map.toml").to_dict()
    assert report["verdict"] == "pass"
    assert {stage: about["paired"] for stage, about in report["stages"].items()} == {
        "activations": 2,
        "logits": 1,
    }
    assert "the [[pair]] for 'misspelt' pairs nothing" in report["notes"]
    assert tracediff.compare(*files).verdict == "fail"

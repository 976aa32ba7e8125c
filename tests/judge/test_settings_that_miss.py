"""An option that does nothing, or too much, must not turn into a silent pass."""

import ml_dtypes
import numpy as np
import pytest

import tracediff
from tests.toys import logged

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((8, 64), np.float32)


def test_a_faulty_baseline_is_refused(tmp_path):
    reference, faulty = logged(tmp_path / "a", y=2 * X), logged(tmp_path / "b", y=3 * X)
    with pytest.raises(tracediff.TracediffError, match="more than any precision explains, in 'y'"):
        tracediff.compare(reference, faulty, baseline=faulty)


def test_a_baseline_calibrates_tensors_with_no_call_graph(tmp_path):
    def rounded(name, x):
        return logged(tmp_path / name, y=0.9999 * x.astype(ml_dtypes.bfloat16).astype(np.float32))

    reference, baseline = logged(tmp_path / "a", y=X), rounded("baseline", X)
    candidate = rounded("b", X * 1.0001)
    assert tracediff.compare(reference, candidate).verdict == "fail"
    assert tracediff.compare(reference, candidate, baseline=baseline).passed
    assert tracediff.compare(reference, rounded("c", X * 1.02), baseline=baseline).verdict == "fail"


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
@pytest.mark.parametrize(("factor", "passes"), [(1, True), (-1, False), (0, False), (1.6, False)])
@pytest.mark.parametrize("as_kernel", [False, True])
def test_a_narrow_type_excuses_its_rounding_and_no_more(tmp_path, dtype, factor, passes, as_kernel):
    def narrow(x):
        return (factor * x).astype(getattr(ml_dtypes, dtype))

    for name, function in (("a", np.copy), ("b", narrow)):
        with tracediff.record(tmp_path / name):
            if as_kernel:
                tracediff.kernel(function, name="y")(1.5 * X)
            else:
                tracediff.log("y", function(1.5 * X))
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").passed == passes


def test_a_stage_that_was_asked_for_and_never_recorded(tmp_path):
    trace = logged(tmp_path / "a", "logits", y=X)
    report = tracediff.compare(trace, trace, stages=["logits", "gradients"])
    assert report.verdict == "inconclusive"
    assert "neither trace has gradients" in str(report)


def test_a_tolerance_for_a_stage_that_is_not_there(tmp_path):
    trace = logged(tmp_path / "a", y=X)
    assert "for logits matches no" in str(tracediff.compare(trace, trace, tol="logits:exact"))


def test_a_config_that_was_found_is_named(tmp_path, monkeypatch):
    (tmp_path / "tracediff.toml").write_text("tolerances.all.atol = 100")
    traces = logged(tmp_path / "a", y=X), logged(tmp_path / "b", y=5 * X)
    monkeypatch.chdir(tmp_path / "a")
    assert "the settings in ../tracediff.toml apply" in str(tracediff.compare(*traces))


@pytest.mark.parametrize(
    ("values", "passes"), [(X, True), (np.float32(0.01), True), (np.float32(1e6), False)]
)
def test_only_whole_numbers_are_step_counters(tmp_path, values, passes):
    np.savez(tmp_path / "a.npz", time_step=values)
    np.savez(tmp_path / "b.npz", time_step=values * np.float32(1 + 1e-6))
    assert tracediff.compare(tmp_path / "a.npz", tmp_path / "b.npz").passed == passes


def test_one_loss_out_of_a_history(tmp_path):
    np.savez(tmp_path / "a.npz", loss=np.float32([3, 2, 1]))
    np.savez(tmp_path / "b.npz", loss=np.float32([1]))
    rule = 'reference = "loss"\ncandidate = "loss"\nreference_layout = [{ slice = [0, 2, 3] }]'
    (config := tmp_path / "c.toml").write_text(f"[[pair]]\n{rule}")
    report = tracediff.compare(tmp_path / "a.npz", tmp_path / "b.npz", config=config)
    assert report.to_dict()["drift"][0]["reference_loss"] == 1


def test_arguments_of_the_wrong_type(tmp_path):
    with pytest.raises(tracediff.TracediffError, match="not as a list"):
        tracediff.compare("a", ["b", "c"])
    with pytest.raises(tracediff.TracediffError, match="depth of '2'"):
        tracediff.record(tmp_path, depth="2").__enter__()

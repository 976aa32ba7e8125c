"""No silent pass."""

import numpy as np
import pytest
import torch

import tracediff
from tests.toys import after, logged, net, run, tokens

X = np.arange(1.0, 7.0)


def test_a_missing_stage_fails(tmp_path):
    reference = run(tmp_path / "a", net())
    candidate = run(tmp_path / "b", net(), stages=["inputs", "parameters", "activations"])
    report = tracediff.compare(reference, candidate)
    assert "FAIL  the candidate has no logits at step 0" in str(report)
    assert report.first_divergence.stage == "logits"
    assert report.to_dict()["stages"]["logits"]["verdict"] == "fail"
    assert tracediff.compare(reference, candidate, stages=["activations"]).passed
    assert tracediff.compare(candidate, reference).passed


def test_a_missing_step_fails(tmp_path):
    for name, steps in (("a", 3), ("b", 2)):
        with tracediff.record(tmp_path / name):
            for _ in range(steps):
                tracediff.log("x", X)
                tracediff.step()
    assert "has no step 2" in str(tracediff.compare(tmp_path / "a", tmp_path / "b", strict=False))


def test_a_missing_run_of_the_model_fails(tmp_path):
    model = net()
    with tracediff.record(tmp_path / "a"):
        model(tokens())
        model(tokens(seed=1))
    report = tracediff.compare(tmp_path / "a", run(tmp_path / "b", model))
    assert "FAIL  the candidate lacks 1 call of Net" in str(report)


def test_agreeing_inputs_and_weights_are_no_pass(tmp_path):
    traces = [run(tmp_path / name, net(), stages=["inputs", "parameters"]) for name in "ab"]
    assert "FAIL  no output could be compared" in str(tracediff.compare(*traces))
    assert tracediff.compare(*traces, stages="parameters").passed


@pytest.mark.parametrize("options", [{"stages": "gradients"}, {"tol": "all:ignore=true"}])
def test_comparing_nothing_is_no_pass(tmp_path, options):
    trace = run(tmp_path / "a", net())
    assert "FAIL  nothing could be compared" in str(tracediff.compare(trace, trace, **options))


def test_empty_tensors_are_no_pass(tmp_path):
    trace = logged(tmp_path / "a", x=np.zeros((0, 3)))
    assert tracediff.compare(trace, trace).verdict == "fail"


def test_tensors_named_by_hand_are_strict(tmp_path):
    both, one = logged(tmp_path / "a", x=X, y=2 * X), logged(tmp_path / "b", x=X)
    assert "the candidate lacks y" in str(tracediff.compare(both, one))
    assert tracediff.compare(both, one, strict=False).passed
    assert tracediff.compare(both, one, tol="all:y:ignore").passed
    assert tracediff.compare(one, both).to_dict()["coverage"]["candidate_only"] == 1


def test_recorded_tensors_are_strict_on_request(tmp_path):
    reference, candidate = run(tmp_path / "a", net()), run(tmp_path / "b", net(), exclude="*.norm")
    assert tracediff.compare(reference, candidate).passed
    assert tracediff.compare(reference, candidate, strict=True).verdict == "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "inconclusive"), (2, "fail")])
def test_an_incomplete_trace_is_compared_as_far_as_it_goes(tmp_path, factor, verdict):
    with pytest.raises(KeyError), tracediff.record(tmp_path / "b"):
        tracediff.log("x", factor * X)
        raise KeyError
    report = tracediff.compare(logged(tmp_path / "a", x=X), tmp_path / "b")
    assert report.verdict == verdict
    assert "the candidate is incomplete: the program raised KeyError" in str(report)


@pytest.mark.usefixtures("unpacked")
def test_damage_is_found_in_a_tensor_that_has_no_partner(tmp_path):
    reference, candidate = logged(tmp_path / "a", x=X), logged(tmp_path / "b", x=X, y=2 * X)
    next(candidate.glob("*-y/c.0")).write_bytes((3 * X).tobytes())
    with pytest.raises(tracediff.TracediffError, match=r"damaged.*'y'"):
        tracediff.compare(reference, candidate)


@pytest.mark.usefixtures("unpacked")
def test_equal_checksums_do_not_stand_in_for_lost_bytes(tmp_path):
    reference, candidate = (logged(tmp_path / name, x=torch.ones(4)) for name in "ab")
    next(candidate.glob("*-x/c.0")).unlink()
    with pytest.raises(tracediff.TracediffError, match="is missing"):
        tracediff.compare(reference, candidate)


def test_a_crash_between_micro_batches_is_no_fault_in_the_gradients(tmp_path):
    def train(path, crashes):
        model = net(depth=1)
        with tracediff.record(path):
            for seed in range(2):
                model(tokens(seed=seed)).square().mean().backward()
                if crashes:
                    raise MemoryError

    train(tmp_path / "a", crashes=False)
    with pytest.raises(MemoryError):
        train(tmp_path / "b", crashes=True)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == "inconclusive"


def test_a_dropped_result_is_named_unless_it_was_compared_on_the_way(tmp_path):
    def returning(name, extra):
        model, kept = net(), []
        after(model.blocks[1], kept.append)
        forward = model.forward
        model.forward = lambda x: {"scores": forward(x), "extra": extra(kept[0])}
        return run(tmp_path / name, model)

    candidate = run(tmp_path / "candidate", net())
    assert "are unpaired" not in str(tracediff.compare(returning("hidden", lambda x: x), candidate))
    pooled = returning("pooled", lambda x: x.mean(1))
    report = tracediff.compare(pooled, candidate)
    assert report.passed
    assert "are unpaired: extra" in str(report)
    assert tracediff.compare(pooled, candidate, strict=True).verdict == "fail"


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_a_candidate_that_shows_only_its_output_is_judged_by_that(tmp_path, factor):
    reply = net()(tokens()).detach() * factor
    with tracediff.record(tmp_path / "b"):
        tracediff.kernel(lambda given: reply, name="server")(tokens())
    report = tracediff.compare(run(tmp_path / "a", net(), tokens()), tmp_path / "b")
    assert report.verdict == ("pass" if factor == 1 else "fail")
    assert ("the candidate lacks parameters, activations" in str(report)) is report.passed

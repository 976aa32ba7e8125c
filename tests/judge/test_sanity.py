import numpy as np
import pytest
import torch

import tracediff
from tests import toys

ONES = np.ones(4, np.float32)


def with_gradients(path, **gradients):
    with tracediff.record(path):
        tracediff.log("logits", ONES, "logits")
        for name, gradient in gradients.items():
            tracediff.log(name, gradient, "gradients")
    return path


@pytest.mark.parametrize(
    ("gradient", "problem"),
    [(ONES, None), (0 * ONES, "is all zeros"), (ONES * np.inf, "is not finite: 0 NaN and 4")],
)
def test_a_stage_that_only_the_candidate_has(tmp_path, gradient, problem):
    traces = with_gradients(tmp_path / "a"), with_gradients(tmp_path / "b", v=ONES, w=gradient)
    assert tracediff.compare(*traces).passed
    report = tracediff.compare(*traces, tol="gradients:finite,nonzero")
    assert report.to_dict()["stages"]["gradients"]["verdict"] == ("fail" if problem else "pass")
    assert (problem or "no difference") in str(report)
    assert tracediff.compare(*traces, tol=["gradients:finite,nonzero", "gradients:w:ignore"]).passed


@pytest.mark.parametrize(("values", "rule"), [(0 * ONES, "nonzero"), (ONES * np.inf, "finite")])
def test_two_sides_that_are_wrong_alike(tmp_path, values, rule):
    traces = [toys.logged(tmp_path / name, "logits", y=values) for name in "ab"]
    assert tracediff.compare(*traces).passed
    assert tracediff.compare(*traces, tol=f"logits:{rule}").first_divergence.kind == rule


def test_a_rule_does_not_replace_the_comparison(tmp_path):
    traces = toys.logged(tmp_path / "a", y=ONES), toys.logged(tmp_path / "b", y=2 * ONES)
    assert tracediff.compare(*traces, tol="all:finite").verdict == "fail"


def test_a_rule_with_nothing_to_check_fails(tmp_path):
    traces = with_gradients(tmp_path / "a"), with_gradients(tmp_path / "b")
    report = tracediff.compare(*traces, tol="gradients:finite")
    assert report.to_dict()["problems"] == ["the candidate has no gradients, which must be finite"]


def test_a_frozen_weight_breaks_no_rule(tmp_path):
    model = toys.net(depth=1)
    model.embed.requires_grad_(False)
    with tracediff.record(tmp_path / "b"):
        model(toys.tokens()).square().mean().backward()
    reference = toys.run(tmp_path / "a", model)
    assert tracediff.compare(reference, tmp_path / "b", tol="gradients:finite,nonzero").passed


def test_kl_and_top1_are_torchs(tmp_path):
    a, b = torch.randn(2, 50, 7, generator=torch.Generator().manual_seed(0))
    b = a + b / 2
    kl = torch.nn.functional.kl_div(b.log_softmax(-1), a.softmax(-1), reduction="batchmean").item()
    top1 = (a.argmax(-1) == b.argmax(-1)).sum().item() / 50
    traces = toys.logged(tmp_path / "a", "logits", y=a), toys.logged(tmp_path / "b", "logits", y=b)
    assert tracediff.compare(*traces, tol=f"logits:kl={kl * 1.001},top1={top1}").passed
    assert tracediff.compare(*traces, tol=f"logits:kl={kl * 0.999}").verdict == "fail"
    assert tracediff.compare(*traces, tol=f"logits:top1={top1 + 0.01}").verdict == "fail"


def test_a_broken_rule_is_not_taken_for_a_missing_tensor(tmp_path):
    traces = with_gradients(tmp_path / "a"), with_gradients(tmp_path / "b", w=0 * ONES)
    report = tracediff.compare(*traces, tol="gradients:nonzero")
    assert (report.first_divergence.kind, report.first_divergence.candidate) == ("nonzero", "w")
    assert "tracediff show" in str(report)

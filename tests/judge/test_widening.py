"""Half-precision results that were saved as float32."""

import numpy as np
import pytest
import torch

import tracediff
from tests.toys import logged, net, tokens


def saved(path, dtype, change=lambda x: x):
    model = net().to(dtype)
    with torch.no_grad():
        hidden = model.blocks[0](model.embed(tokens()))
        results = {"hidden": hidden, "later": model.blocks[1](hidden), "logits": model(tokens())}
        results["logits"] = change(results["logits"])
        results["loss"] = results["logits"].logsumexp(-1).mean()
    np.savez(path, **{name: value.float().numpy() for name, value in results.items()})
    return path


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_widened_results_are_judged_by_the_type_that_they_had(tmp_path, name):
    reference, dtype = saved(tmp_path / "a.npz", torch.float32), getattr(torch, name)
    report = tracediff.compare(reference, saved(tmp_path / "b.npz", dtype))
    assert report.passed
    assert f"precision the candidate holds {name} values" in str(report)
    faulty = saved(tmp_path / "c.npz", dtype, lambda x: 1.1 * x)
    assert tracediff.compare(reference, faulty).first_divergence.reference == "logits"


def test_one_rounded_result_among_float32_ones_is_a_fault(tmp_path):
    candidate = saved(tmp_path / "b.npz", torch.float32, lambda x: x.bfloat16().float())
    report = tracediff.compare(saved(tmp_path / "a.npz", torch.float32), candidate)
    assert report.first_divergence.kind == "precision"


@pytest.mark.parametrize("step", [1, 1 / 256])
def test_round_numbers_are_no_sign_of_half_precision(tmp_path, step):
    grid = step * np.arange(256, dtype=np.float32)
    traces = logged(tmp_path / "a", x=grid), logged(tmp_path / "b", x=1.001 * grid)
    assert tracediff.compare(*traces).verdict == "fail"


def test_weights_that_went_through_half_precision_still_fail(tmp_path):
    weight = net().head.weight.detach()
    reference = logged(tmp_path / "a", "parameters", w=weight)
    candidate = logged(tmp_path / "b", "parameters", w=weight.bfloat16().float())
    assert tracediff.compare(reference, candidate).verdict == "fail"


@pytest.mark.parametrize("stage", ["logits", "activations"])
def test_a_lone_result_is_judged_by_the_type_that_it_had(tmp_path, stage):
    ours, theirs = (net().to(dtype)(tokens()).float() for dtype in (torch.float32, torch.bfloat16))
    traces = logged(tmp_path / "a", stage, x=ours), logged(tmp_path / "b", stage, x=theirs)
    assert tracediff.compare(*traces).passed
    faulty = logged(tmp_path / "c", stage, x=(1.1 * theirs).bfloat16().float())
    assert tracediff.compare(traces[0], faulty).verdict == "fail"

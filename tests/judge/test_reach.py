"""An excuse, a fault or a quantised tensor bears only on what can be computed from it."""

import numpy as np
import pytest
import torch
from torch import nn

import tracediff
from tests.judge.test_excuses import Argmax, X, model
from tests.operations.attention import hidden
from tests.operations.test_inner_values import Attention
from tests.toys import after, compared, net, tokens
from tracediff.judge import margins
from tracediff.pipeline import result_of


def recorded(path, *runs):
    with tracediff.record(path), torch.no_grad():
        for module, given in runs:
            module(given)
    return path


def attention(dtype, base):
    return Attention(base).to(dtype), torch.tensor(hidden(24)).to(dtype)


def test_a_near_tie_in_one_model_hides_no_inner_fault_in_another(tmp_path):
    def side(name, dtype, base):
        chooser = model(Argmax).to(dtype), X.to(dtype)
        return recorded(tmp_path / name, chooser, attention(dtype, base))

    reference = side("a", torch.float32, 10.0)
    correct = tracediff.compare(reference, side("b", torch.bfloat16, 10.0))
    assert correct.passed
    assert "a near tie in" in str(correct)
    faulty = tracediff.compare(reference, side("c", torch.bfloat16, 1000.0))
    assert (faulty.verdict, faulty.first_divergence.reference) == ("fail", "Attention")


def test_a_quantised_model_changes_no_allowance_of_another(tmp_path):
    def allowances(name, quantize):
        small = nn.Sequential(nn.Linear(32, 32))
        port = nn.Sequential(nn.Linear(32, 32))
        port.load_state_dict(small.state_dict())
        if quantize:
            port = torch.ao.quantization.quantize_dynamic(port, {nn.Linear})
        traces = (
            recorded(tmp_path / f"{name}-a", (net(), tokens()), (small, X)),
            recorded(tmp_path / f"{name}-b", (net().bfloat16(), tokens()), (port, X)),
        )
        rulings = result_of(traces[0], traces[1:]).worst.judgement.rulings
        return [[c.allowed for c in r.checks] for r in rulings if r.entry.root == "Net"]

    with pytest.warns(Warning):  # PyTorch has deprecated its own quantisation.
        beside_quantized = allowances("int8", quantize=True)
    assert beside_quantized == allowances("float", quantize=False)


def test_a_fault_in_one_case_is_not_inherited_by_the_next(tmp_path):
    def side(name, factor):
        with tracediff.record(tmp_path / name):
            for number in range(2):
                with tracediff.case(number=number):
                    layer = model(nn.Tanh)
                    after(layer[1], lambda y: factor * y)
                    layer(X)
        return tmp_path / name

    report = tracediff.compare(side("a", 1), side("b", 2)).to_dict()
    outputs = [x["status"] for x in report["tensors"] if x["reference"].startswith("1:output")]
    assert outputs == ["fail", "fail"]


def test_an_excuse_names_the_rows_that_it_covers(tmp_path):
    report = compared(tmp_path, dtype=torch.bfloat16, model=model(Argmax), args=[X])
    with torch.no_grad():
        tipped = model(Argmax)(X) != model(Argmax).bfloat16()(X.bfloat16())
    [excuse, *_] = [tensor["excuse"] for tensor in report.to_dict()["tensors"] if tensor["excuse"]]
    rows = np.flatnonzero(tipped).tolist()
    assert excuse == {"kind": "near_tie", "unit": "rows", "count": len(rows), "indices": rows}


def test_the_expected_share_of_near_ties_is_the_share_that_pass_the_margin_test():
    spread_evenly = np.linspace(0, 0.5, 100_001)
    share = margins.is_near_tie(spread_evenly, 0.01).mean()
    assert share == pytest.approx(margins.tip_chance(0.01, spacing=0.5), rel=1e-3)
    assert margins.most_tips(1e-6) == 0 < 100 < margins.most_tips(100) < 140

"""A port that lists its choices of experts in another order, and weighs them in its own code."""

import pytest
import torch
from torch import nn

import tracediff
from benchmarks.ports.port import Port
from benchmarks.ports.replaying import replayed
from tests.judge.test_routing import Mixture, X


def port(listed=lambda picks: picks, scale=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), Mixture(), nn.Linear(32, 32))
    block = model[1]
    block.router.listed = listed
    if scale:
        choose, kept = block.router.forward, {}

        def route(x):
            picks, kept["weights"] = choose(x)
            return picks

        block.router.forward = route
        block.experts.forward = lambda x, picks: torch.einsum(
            "btk,btkoi,bti->bto", scale * kept["weights"], block.experts.weight[picks], x
        )
        block.forward = lambda x: block.experts(x, block.router(x))
    return Port(model, torch.no_grad()(lambda: model(X)))


def last_two_swapped(picks):
    return picks[..., [0, 1, 3, 2]]


@pytest.mark.parametrize(("scale", "passes"), [(1.0, True), (1.1, False)])
def test_the_references_choices_do_not_meet_the_ports_weights(tmp_path, scale, passes):
    reference = port().record(tmp_path / "reference")
    path = replayed(reference, lambda: port(last_two_swapped, scale), tmp_path / "t", isolate=True)
    assert tracediff.compare(reference, path).passed == passes
    assert any("in another order" in note for note in tracediff.open(path).notes)

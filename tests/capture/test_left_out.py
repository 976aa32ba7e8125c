"""What a filter leaves out is in no part of the trace."""

import numpy as np
import pytest
import torch
from torch import nn

from tracediff.trace.operations import Graph
from tracediff.trace.stages import Stage

IDS = [31337, 14242, 27771, 12345, 19]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.flatten = nn.Embedding(32000, 8), nn.Flatten(0, 1)
        self.secret, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, ids, extra, copy=None):
        hidden = self.embed(ids[:, :-1].long()) + self.flatten(extra) + extra.flatten(0, 1)
        self.hidden = self.secret(hidden)
        return (self.head(hidden + self.hidden.clone()) @ self.secret.weight.T.contiguous()).tanh()


def stored(made):
    return b"".join(file.read_bytes() for file in made.path.rglob("*") if file.is_file())


def without(*names):
    return {"stages": [stage for stage in Stage if stage not in names]}


def recorded(record, **options):
    """The trace, and by name a few bytes of each thing that a filter may leave out."""
    with record(**options) as made, torch.no_grad():
        model, extra = Model(), torch.randn(2, 2, 8)
        output = model(torch.tensor([IDS]), extra, copy=IDS)
        (output.clone() + 1).sum()
    things = {
        "ids": np.array(IDS[:3]),
        "extra": extra[0, 0],
        "weight": model.secret.weight[0],
        "transposed": model.secret.weight.T[0],
        "hidden": model.hidden[0, 0],
        "output": output[0, 0],
    }
    as_bytes = {
        name: np.array(torch.as_tensor(x).detach().numpy()).tobytes() for name, x in things.items()
    }
    return made, as_bytes | {"ids as text": f"{IDS[0]},{IDS[1]}".encode()}


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        ({}, set()),
        (without("inputs"), {"ids", "ids as text", "extra"}),
        (without("inputs") | {"no_lines": True}, {"ids", "ids as text", "extra", "transposed"}),
        (without("parameters"), {"weight", "transposed"}),
        ({"exclude": ["secret"]}, {"weight", "transposed", "hidden"}),
        ({"depth": 0}, {"hidden"}),
        (
            {"stages": ["results"]},
            {"ids", "ids as text", "extra", "weight", "transposed", "hidden", "output"},
        ),
    ],
)
def test_only_what_was_asked_for_is_stored(record, options, gone):
    made, things = recorded(record, **options)
    everything = stored(made).replace(b", ", b",") if "ids" in gone else stored(made)
    assert {name for name, bits in things.items() if bits not in everything} == gone


@pytest.mark.parametrize("stages", [("inputs",), ("parameters",), ("inputs", "parameters")])
def test_the_operations_on_activations_keep_their_samples(record, stages):
    made, _ = recorded(record, **without(*stages))
    [product] = (x for x in Graph(made.trace) if x.name == "matmul")
    assert product.sample is not None

"""`check` gives other values to weights of all ones or zeros that the candidate does not read."""

import json
from pathlib import Path

import pytest

from tests.cli.test_check import check

pytestmark = pytest.mark.slow

MODEL = """
import sys, torch
from torch import nn

variant, dtype = sys.argv[1], getattr(torch, sys.argv[2])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        if variant != "lacks":
            self.scale = nn.Parameter(torch.ones(32))

    def forward(self, x):
        hidden = self.up(x)
        if variant == "reads":
            hidden = hidden * self.scale
        if variant == "reads-unseen":
            hidden = hidden * torch.tensor(self.scale.tolist(), dtype=hidden.dtype)
        return self.down(hidden.tanh())


torch.manual_seed(0)
model = Net().to(dtype)
with torch.no_grad():
    model(torch.randn(8, 16).to(dtype))
"""


def checked(variant, dtype="float32", *options, status):
    Path("net.py").write_text(MODEL)
    programs = "net.py reads float32", f"net.py {variant} {dtype}"
    report = json.loads(check(*programs, *options, "--json", "-", status=status).stdout)
    return [x for x in report["experiments"] if x["name"] == "weights"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_dropped_scale_fails(dtype):
    [experiment] = checked("drops", dtype, status=1)
    assert "other values than ones or zeros in scale" in experiment["summary"]


def test_a_weight_that_is_read_needs_no_experiment():
    assert not checked("reads", status=0)


def test_a_weight_that_is_read_out_of_sight_passes():
    assert [x["verdict"] for x in checked("reads-unseen", status=0)] == ["pass"]


@pytest.mark.parametrize(("variant", "options"), [("lacks", []), ("drops", ["--no-replay"])])
def test_it_says_when_it_could_not_tell(variant, options):
    [experiment] = checked(variant, "float32", *options, status=0)
    assert experiment["verdict"] is None
    assert "in scale could hide a dropped term" in experiment["summary"]

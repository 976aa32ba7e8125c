"""Faults whose first symptom points at something else."""

import pytest
import torch
from torch import nn

import tracediff
from tests.judge.loops import batch, classifier, loss_on, train
from tests.toys import run


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_clipping_on_one_side(tmp_path, optimizer):
    def clip(_step, model, _optimizer):
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    plain = train(tmp_path / "a", steps=2, optimizer=optimizer)
    clipped = train(tmp_path / "b", steps=2, optimizer=optimizer, before_update=clip)
    for traces, side in (((plain, clipped), "candidate"), ((clipped, plain), "reference")):
        first = tracediff.compare(*traces).first_divergence
        assert first.cause == "gradient clipping on one side"
        assert first.evidence.endswith(f"only the {side} clips it to 0.5")


def test_a_loss_that_is_divided_after_backward(tmp_path):
    x, y = batch(0)
    for name, parts in (("a", 1), ("b", 4)):
        model = classifier()
        with tracediff.record(tmp_path / name):
            for part in zip(x.chunk(parts), y.chunk(parts), strict=True):
                loss_on(model, *part).backward()
    first = tracediff.compare(tmp_path / "a", tmp_path / "b").first_divergence
    assert (first.reference, first.evidence) == ("loss", "every gradient is 4 x the reference's")


def test_a_wrong_eps_in_a_folded_norm(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    ).eval()
    model[1].running_var.uniform_(0.05, 0.5)
    model[1].weight.data.uniform_(0.5, 2)
    given = torch.randn(2, 3, 8, 8)
    ours = run(tmp_path / "a", model, given)
    model[1].eps = 1e-3
    model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    first = tracediff.compare(ours, run(tmp_path / "b", model, given)).first_divergence
    assert first.evidence == "1 is folded in with an eps of 0.001, not 1e-05"


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.down, self.up = (
            nn.Parameter(torch.randn(2, 16) / 4),
            nn.Parameter(torch.randn(16, 2) / 4),
        )

    def forward(self, x):
        return super().forward(x) + x @ self.down.T @ self.up.T

    def merged(self, scale):
        layer = nn.Linear(16, 16)
        layer.weight.data, layer.bias = (
            self.weight.data + scale * self.up.data @ self.down.data,
            self.bias,
        )
        return layer


def test_one_wrongly_merged_adapter_accuses_no_other(tmp_path):
    torch.manual_seed(0)
    model, given = nn.Sequential(*(Adapted() for _ in range(4))), torch.randn(5, 16)
    merged = nn.Sequential(*(layer.merged(2 if n == 1 else 1) for n, layer in enumerate(model)))
    report = tracediff.compare(
        run(tmp_path / "a", model, given), run(tmp_path / "b", merged, given)
    )
    failed = [t["reference"] for t in report.to_dict()["tensors"] if t["status"] == "fail"]
    assert failed == ["1.weight"]


class Positioned(nn.Module):
    def __init__(self, base, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.layer = name, nn.Linear(16, 16)
        table = (torch.arange(12)[:, None] * base ** -torch.linspace(0, 1, 16)).sin()
        if name == "table":
            self.table = nn.Parameter(table)
        else:
            self.register_buffer(name, table[None])

    def forward(self, x):
        return self.layer(x + getattr(self, self.name))


def test_a_fixed_table_with_other_values(tmp_path):
    given = torch.randn(2, 12, 16)
    ours = run(tmp_path / "a", Positioned(10_000, "table"), given)
    first = tracediff.compare(
        ours, run(tmp_path / "b", Positioned(1000, "sines"), given)
    ).first_divergence
    assert "lacks" not in (first.cause or "")
    assert "table" in f"{first.reference} {first.evidence}"

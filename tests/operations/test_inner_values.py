"""Faults that half precision rounds away before they reach a module's output."""

import mlx.core as mx
import mlx.nn
import pytest
import torch
from torch import nn

import tracediff
from tests.operations.attention import HEADS, WEIGHTS, WIDTH, hidden

pytestmark = pytest.mark.slow

SMALL = {name: weight / (16 if name in "qk" else 1) for name, weight in WEIGHTS.items()}


def rotated(x, base):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * base ** (-torch.arange(half) / half)  # base
    cos, sin = (f(angles).repeat(1, 2).to(x.dtype) for f in (torch.cos, torch.sin))
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


class Attention(nn.Module):
    def __init__(self, base=10.0, way="plain"):
        super().__init__()
        self.base, self.way = base, way
        for name, weight in SMALL.items():
            self.add_module(name, nn.Linear(WIDTH, WIDTH, bias=False))
            getattr(self, name).weight.data = torch.tensor(weight)

    def forward(self, x):
        q, k, v = (
            f(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = rotated(q, self.base), rotated(k, self.base)
        if self.way == "keys reversed":
            k, v = k.flip(2), v.flip(2)
        elif self.way == "heads reversed":
            q, k, v = q.flip(1), k.flip(1), v.flip(1)
        elif self.way == "keys centred":
            k = k - k.mean(2, keepdim=True)
        if self.way == "fused":
            mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        else:
            scores = q * q.shape[-1] ** -0.5 @ k.mT + (self.way == "shifted")
            mixed = scores.softmax(-1) @ v
        mixed = mixed.flip(1) if self.way == "heads reversed" else mixed
        return self.o(mixed.transpose(1, 2).flatten(2))


class InMlx(mlx.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        for name, weight in SMALL.items():
            self[name] = mlx.nn.Linear(WIDTH, WIDTH, bias=False)
            self[name].weight = mx.array(weight, mx.bfloat16)

    def __call__(self, x):
        q, k, v = (self[n](x).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for n in "qkv")
        turn = {"traditional": False, "base": self.base, "scale": 1.0, "offset": 0}
        q, k = (mx.fast.rope(t, t.shape[-1], **turn) for t in (q, k))
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5)
        return self.o(mixed.swapaxes(1, 2).reshape(x.shape))


def recorded(path, model, dtype=torch.bfloat16, **options):
    x = hidden(24)
    is_mlx = isinstance(model, InMlx)
    model = model if is_mlx else model.to(dtype)
    with tracediff.record(path, **options):
        model(mx.array(x, mx.bfloat16) if is_mlx else torch.tensor(x).to(dtype))
    return path


@pytest.mark.parametrize(
    "way", ["plain", "fused", "shifted", "keys centred", "keys reversed", "heads reversed"]
)
def test_scores_may_be_computed_in_any_way(tmp_path, way):
    ours = recorded(tmp_path / "a", Attention(), torch.float32)
    assert tracediff.compare(ours, recorded(tmp_path / "b", Attention(way=way))).verdict == "pass"


@pytest.mark.parametrize("way", ["plain", "fused"])
@pytest.mark.parametrize("port", [Attention, InMlx])
def test_wrong_scores_show_where_the_output_hides_them(tmp_path, way, port):
    ours = recorded(tmp_path / "a", Attention(way=way))
    assert tracediff.compare(ours, recorded(tmp_path / "b", port(10.0))).verdict == "pass"
    unseen = recorded(tmp_path / "c", port(100.0), no_lines=True)
    assert tracediff.compare(ours, unseen).verdict == "pass"
    report = tracediff.compare(ours, recorded(tmp_path / "d", port(100.0)))
    assert "error in the scores" in str(report)
    lines = report.to_dict()["first_divergence"]["lines"]["candidate"][:3]
    assert any("base" in line["text"] or "rope" in line["text"] for line in lines), report


class Smoothed(nn.Module):
    def __init__(self, correction, factor=1.0):
        super().__init__()
        self.correction, self.factor = correction, factor

    def forward(self, x):
        variance = x.float().var(1, correction=self.correction) * self.factor
        return (1 + 0.1 * variance).to(x.dtype)


def test_a_small_term_is_judged_only_where_nothing_makes_up_for_it(tmp_path):
    ours = recorded(tmp_path / "a", Smoothed(1))
    made_up = recorded(tmp_path / "b", Smoothed(0, 24 / 23), torch.float16)
    assert tracediff.compare(ours, made_up).verdict == "pass"
    blame = tracediff.compare(ours, recorded(tmp_path / "c", Smoothed(0))).first_divergence
    assert blame.cause == "var is given correction=0, not correction=1"

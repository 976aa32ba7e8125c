"""Routers, steps and attention, each of which one of the judge's numbers is there for."""

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import tracediff
from tests.judge.controls.pairs import (
    HALF,
    Code,
    of_functions,
    of_models,
    randn,
    seeded,
    verdict,
)
from tests.toys import after, net, tokens

pytestmark = pytest.mark.slow


class Mixture(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router = nn.Linear(32, experts)
        self.weight = nn.Parameter(torch.randn(experts, 32, 32) / 32**0.5)

    def forward(self, x):
        weights, picks = self.router(x).softmax(-1).topk(2)
        return torch.einsum("tk,tkoi,ti->to", weights, self.weight[picks], x)


def test_a_tie_among_experts_that_are_never_chosen_excuses_no_token(tmp_path):
    model, x = nn.Sequential(seeded(Mixture, 128)), randn(64, 32)
    margins = -model[0].router(x).topk(10).values.diff().amax(-1)
    token = margins.argmax()
    plant = lambda port: after(port[0], lambda y: y.index_fill(0, token, 0))  # noqa: E731
    assert of_models(tmp_path, model, x, torch.float16, plant) != "pass"


# Attention's scores


class Attention(nn.Module):
    def __init__(self, size, scores=lambda q, k: q @ k.mT / 4):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32) for _ in range(4))
        self.q.weight.data *= size
        self.q.bias.data *= size
        self.scores = scores
        self.order = lambda x: x

    def forward(self, x):
        q, k, v = (
            self.order(f(x).unflatten(-1, (2, 16)).transpose(1, 2))
            for f in (self.q, self.k, self.v)
        )
        return self.o(self.order(self.scores(q, k).softmax(-1) @ v).transpose(1, 2).flatten(2))


def causal(scores):
    return lambda q, k: scores(q, k) + torch.full((k.shape[2],) * 2, -1e4).triu(1).to(q.dtype)


def attending(folder, x, size, reference, candidate, order=None):
    def change(port):
        port.scores, port.order = candidate, order or port.order

    return of_models(folder, seeded(Attention, size, reference), x, HALF, change)


def plain(q, k):
    return q @ k.mT / 4


def test_a_mask_hides_no_wrong_scores(tmp_path):
    wrong = causal(lambda q, k: plain(q.flip(-1), k))
    assert attending(tmp_path, randn(2, 16, 32), 0.01, causal(plain), wrong) == "fail"


def test_wrong_scores_show_though_the_first_positions_agree(tmp_path):
    def wrong(q, k):
        return plain(torch.cat([q[:, :, :2], q[:, :, 2:].flip(-1)], 2), k)

    assert attending(tmp_path, randn(2, 16, 32), 0.01, plain, wrong) == "fail"


def test_many_heads_may_be_kept_in_another_order(tmp_path):
    x = randn(4, 128, 32)
    assert attending(tmp_path, x, 1, plain, plain, lambda x: x.flip(1)) == "pass"


def test_two_scores_are_too_few_to_judge(tmp_path):
    x = randn(4, 1, 32) + randn(4, 2, 32, seed=5) / 50
    assert attending(tmp_path, x, 1, plain, plain) == "pass"


def test_small_scores_may_lose_digits_that_do_not_matter(tmp_path):
    lossy = lambda q, k: plain(q, (k + 40) - 40)  # noqa: E731
    assert attending(tmp_path, randn(2, 16, 32), 0.1, plain, lossy) == "pass"


# Steps


def test_a_sketch_takes_no_clamp_for_a_quantiser(tmp_path):
    def plant(port):
        after(port[0], lambda y: y * (1 + 1e-6 * (torch.arange(32) == 0)))
        after(port[1], lambda y: y + 0.1 * (torch.arange(y.numel()).view_as(y) % 1000 < 3))

    model = nn.Sequential(Code(lambda x: x), Code(lambda x: x.clamp(-2.5, 2.5)))
    assert of_models(tmp_path, model, randn(64, 32), change=plant, sketch=True) == "fail"


def test_a_sketch_takes_no_sign_for_a_quantiser(tmp_path):
    sides, before = (torch.sign, lambda x: (x - 6e-3).sign()), seeded(nn.Linear, 32, 32)
    found = of_functions(tmp_path, *sides, randn(64, 32), torch.float16, before, sketch=True)
    assert found == "fail"


def test_a_sketch_cannot_show_which_tokens_went_to_other_experts(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Linear(32, 32), Mixture(16)))
    assert of_models(tmp_path, model, randn(1024, 32), HALF, sketch=True) == "pass"


def test_a_tie_that_no_tensor_shows_may_part_two_generations(tmp_path):
    """A penalty on the likeliest token leaves it level with the next, and rounding picks one."""
    sides = {"a": net(), "b": net()}
    quantize_(sides["b"], Int8WeightOnlyConfig())
    logits = [model(tokens(batch=1))[0, -1].detach().float() for model in sides.values()]
    first, second = logits[0].topk(2).indices
    lead = sum(own[first] - own[second] for own in logits) / 2
    penalty = lead * (torch.arange(40) == first)
    for name, model in sides.items():
        given = tokens(batch=1)
        with tracediff.record(tmp_path / name), torch.no_grad():
            for _ in range(3):
                given = (model(given)[:, -1].float() - penalty).argmax(-1, keepdim=True)
    assert verdict(tmp_path / "a", tmp_path / "b") != "fail"

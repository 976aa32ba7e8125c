"""Mixtures of experts whose routers record their choices, and choose by scores that they hide."""

from functools import partial

import pytest
import torch
from torch import nn

import tracediff
from tests.toys import after, compared, run, tokens

pytestmark = pytest.mark.slow

X = torch.randn(4, 64, 32, generator=torch.Generator().manual_seed(0))
EXPERTS, GROUPS = 16, 4


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, 32) / 32**0.5)
        self.register_buffer("bias", 0.1 * torch.randn(EXPERTS))
        self.biased = lambda scores: scores + self.bias
        self.allowed = lambda groups: groups.topk(2).indices
        self.listed = lambda picks: picks
        self.weighed = lambda weights: 2.5 * weights

    def forward(self, x):
        scores = (x @ self.weight.T).sigmoid()
        groups = self.biased(scores).unflatten(-1, (GROUPS, -1))
        best = self.allowed(groups.amax(-1))
        is_allowed = torch.zeros_like(groups[..., 0]).scatter(-1, best, 1)
        picks = self.listed((groups + 9 * (is_allowed[..., None] - 1)).flatten(-2).topk(4).indices)
        weights = scores.gather(-1, picks)
        return picks, self.weighed(weights / weights.sum(-1, keepdim=True))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, 32, 32) / 32**0.5)

    def forward(self, x, picks, weights):
        return torch.einsum("btk,btkoi,bti->bto", weights, self.weight[picks], x)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = Router(), Experts()

    def forward(self, x):
        return self.experts(x, *self.router(x))


def report(folder, dtype, plant=None, **changes):
    def change(port):
        vars(port[1].router).update(changes)
        if plant:
            plant(port[1])

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), Mixture(), nn.Linear(32, 32))
    return compared(folder, change, dtype, model=model, args=[X])


def reasons(report):
    return {tensor["reason"] for tensor in report.to_dict()["tensors"]}


def backwards(picks):
    return picks.flip(-1)


def test_the_same_experts_in_another_order_pass(tmp_path):
    found = report(tmp_path, torch.float32, listed=backwards)
    assert found.passed
    assert "the same experts were chosen, in another order" in reasons(found)


@pytest.mark.parametrize("changes", [{}, {"listed": backwards}], ids=["as listed", "reordered"])
def test_rounding_may_tip_a_biased_and_grouped_choice(tmp_path, changes):
    found = report(tmp_path, torch.bfloat16, **changes)
    assert found.passed
    assert "a near tie in 1.router rerouted" in str(found)


FAULTS = {
    "no bias": {"biased": lambda scores: scores},
    "no groups": {"allowed": lambda groups: groups.topk(GROUPS).indices},
    "another scale": {"weighed": lambda weights: 2 * weights},
    "weights in another order": {"weighed": lambda weights: 2.5 * weights.flip(-1)},
    "another scale, reordered": {"weighed": lambda weights: 2 * weights, "listed": backwards},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_router_is_blamed(tmp_path, fault, dtype):
    assert report(tmp_path, dtype, **FAULTS[fault]).first_divergence.reference == "1.router"


def test_one_rerouted_token_is_a_fault_when_the_inputs_are_equal(tmp_path):
    def listed(picks):
        picks[0, 0] = (picks[0, 0] + 1) % EXPERTS
        return picks

    assert report(tmp_path, torch.float32, listed=listed).first_divergence.reference == "1.router"


@pytest.mark.parametrize("path", ["", "experts"])
def test_tipped_tokens_do_not_hide_a_fault_in_the_others(tmp_path, path):
    def plant(block):
        after(block.get_submodule(path), lambda y: 1.05 * y)

    found = report(tmp_path, torch.bfloat16, plant)
    assert found.first_divergence.reference == f"1.{path}".rstrip(".")


class Dispatching(nn.Module):
    """One port keeps each token's experts apart. The other sorts by expert, and joins them."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, 32, 32) / 32**0.5)
        self.activation = nn.ReLU()
        self.sorts = False

    def forward(self, x, picks):
        rows = torch.einsum("btkoi,bti->btko", self.weight[picks], x)
        if not self.sorts:
            return self.activation(rows)
        order = picks.flatten().argsort()
        return self.activation(rows.flatten(0, 2)[order])[order.argsort()].view_as(rows).sum(2)


class DispatchingBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts, self.head = Dispatching(), nn.Linear(32, 32)

    def forward(self, x):
        picks = (torch.arange(4 * 64 * 2) * 7 % EXPERTS).view(4, 64, 2)
        found = self.experts(x, picks)
        return self.head(found if self.experts.sorts else found.sum(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()])
def test_rows_that_are_sorted_by_expert_are_judged_where_they_join(tmp_path, dtype, activation):
    def plant(model):
        model.experts.sorts, model.experts.activation = True, activation

    report = compared(tmp_path, plant, dtype, DispatchingBlock(), [X])
    assert report.passed == isinstance(activation, nn.ReLU), str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_sort_may_leave_an_experts_tokens_in_any_order(tmp_path, monkeypatch, dtype, is_right):
    """PyTorch's sort is stable on a GPU, and not on a CPU."""
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 40, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = MixtralForCausalLM(MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=4))
    reference = run(tmp_path / "a", model, tokens(length=64))
    monkeypatch.setattr(torch, "sort", partial(torch.sort, stable=True))
    if not is_right:
        model.model.layers[0].mlp.experts.act_fn = nn.GELU()
    report = tracediff.compare(reference, run(tmp_path / "b", model.to(dtype), tokens(length=64)))
    assert "in its own order" in str(report.to_dict())
    assert report.passed == is_right, str(report)
    assert is_right or report.first_divergence.reference == "model.layers.0.mlp.experts"

"""Every value of the reference is accounted for, and no allowance grows without bound."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import tracediff
from tests.toys import after, compared, net, run, tokens
from tracediff.config.settings import Config
from tracediff.judge.judging import judge
from tracediff.judge.noise.measured import Experiments
from tracediff.pipeline import aligned
from tracediff.report.content.wording import gap_text

X = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def verdict(folder, ours, theirs, *given):
    traces = (
        run(folder / name, Function(function), *(given or [X]))
        for name, function in (("a", ours), ("b", theirs))
    )
    return tracediff.compare(*traces).verdict


def test_each_value_ends_in_one_state(tmp_path):
    report = compared(tmp_path, lambda model: after(model.blocks[1].up, torch.neg))
    ledger = report.to_dict()["ledger"]
    assert sum(ledger.values()) == len(tracediff.open(tmp_path / "reference"))
    assert (ledger["differs"], ledger["open"]) == (1, 0)
    assert ledger["agrees"] > ledger["follows"] > 1


def test_a_value_that_nothing_accounts_for_stays_open(tmp_path):
    alignment = aligned(run(tmp_path / "a", net()), run(tmp_path / "b", net()), Config())
    assert judge(alignment, Config(), (), Experiments()).verdict == "pass"
    pairs = [pair for pair in alignment.pairs if pair.reference.entry.name != "head.bias"]
    judgement = judge(replace(alignment, pairs=pairs), Config(), (), Experiments())
    standings = judgement.ledger.standings
    assert [entry.name for entry in standings if standings[entry] == "open"] == ["head.bias"]
    assert judgement.verdict == "inconclusive"
    assert "head.bias (step 0) was not compared, and nothing" in gap_text(*judgement.gaps)


def test_what_the_user_leaves_out_is_in_the_ledger_too(tmp_path):
    report = compared(tmp_path, stages=["logits"])
    ledger, count = report.to_dict()["ledger"], len(tracediff.open(tmp_path / "reference"))
    assert report.passed
    assert (ledger["agrees"], ledger["left_out"], ledger["open"]) == (1, count - 1, 0)


def test_a_second_model_that_the_candidate_never_runs_does_not_pass(tmp_path):
    for name, count in (("a", 2), ("b", 1)):
        with tracediff.record(tmp_path / name):
            for model in (net(), Function(lambda m, x: m.first(x)))[:count]:
                model(X if isinstance(model, Function) else tokens())
    report = tracediff.compare(tmp_path / "a", tmp_path / "b")
    assert report.verdict == "inconclusive"
    assert "Function's output (step 0) comes from a run that the candidate has no" in str(report)


def test_a_tuple_in_the_wrong_order_fails(tmp_path):
    ours, theirs = lambda m, x: (m.first(x), m.second(x)), lambda m, x: (m.second(x), m.first(x))
    assert verdict(tmp_path, ours, theirs) == "fail"


@pytest.mark.parametrize(
    "result", [lambda y: y.sum().item(), lambda y: y[0].tolist(), lambda y: str(y.argmax().item())]
)
@pytest.mark.parametrize(("sign", "expected"), [(1, "pass"), (-1, "fail")])
def test_numbers_lists_and_text_are_results_too(tmp_path, result, sign, expected):
    ours, theirs = lambda m, x: result(m.first(x)), lambda m, x: result(sign * m.first(x))
    assert verdict(tmp_path, ours, theirs) == expected


class Gated(nn.Module):
    def __init__(self, gate, is_weight):
        super().__init__()
        self.branch, self.other = Function(lambda m, x: m.first(x).relu()), nn.Linear(32, 32)
        self.gate = nn.Parameter(torch.full((32,), gate)) if is_weight else gate

    def forward(self, x):
        x = self.other(x)
        return x + self.gate * self.branch(x)


@pytest.mark.parametrize("is_weight", [True, False])
@pytest.mark.parametrize("gate", [0.0, 1e-6])
def test_a_wrong_branch_behind_a_shut_gate_fails(tmp_path, gate, is_weight):
    def plant(model):
        model.branch.function = lambda m, x: m.first(x).tanh()

    report = compared(tmp_path, plant, model=Gated(gate, is_weight), args=[X])
    assert report.first_divergence.reference == "branch"


def test_a_scale_on_the_other_side_of_a_boundary_passes(tmp_path):
    def plant(model):
        model.branch.function, model.gate = lambda m, x: 0.5 * m.first(x).relu(), 1.0

    assert compared(tmp_path, plant, model=Gated(0.5, is_weight=False), args=[X]).passed


def test_an_error_that_grows_at_each_call_does_not_pass(tmp_path):
    def plant(model):
        for depth, layer in enumerate(model):
            after(layer, lambda y, depth=depth: y + 1e-6 * 4**depth * y.roll(1, -1))

    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.LayerNorm(32) for _ in range(10)))
    assert compared(tmp_path, plant, model=layers, args=[X]).verdict == "fail"


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.06, False)])
def test_a_few_calls_that_are_not_compared_hide_no_fault(tmp_path, factor, passes):
    def plant(model):
        model[1] = nn.Identity()
        after(model[2], lambda y: factor * y)

    class Unchanged(nn.Module):
        def forward(self, x):
            return x.clone()

    torch.manual_seed(0)
    skipped = nn.Sequential(*(Unchanged() for _ in range(9)))
    model = nn.Sequential(nn.Linear(32, 32), skipped, nn.Linear(32, 32))
    assert compared(tmp_path, plant, torch.bfloat16, model=model, args=[X]).passed is passes


def test_a_drop_in_precision_is_said_under_the_verdict(tmp_path):
    def plant(model):
        model.blocks[1].up.register_forward_pre_hook(lambda _, args: args[0].bfloat16())
        after(model.blocks[1].up.bfloat16(), torch.Tensor.float)

    lead = str(compared(tmp_path, plant)).split("\n\n")[1]
    assert "precision the candidate drops to bfloat16 at blocks.1.up" in lead
    assert compared(tmp_path / "same").to_dict()["precision_drops"] == []


@pytest.mark.parametrize(("name", "passes"), [("attention_mask", True), ("completion_mask", False)])
def test_a_name_alone_does_not_make_a_mask_padding(tmp_path, name, passes):
    class Masked(nn.Module):
        def forward(self, tokens, **masks):
            return self.net(tokens) + self.junk * (1 - masks[name])[..., None]

    mask = (torch.arange(10) < torch.tensor([[10], [6]])).long()
    for side, junk in (("a", 0), ("b", 1)):
        model = Masked()
        model.net, model.junk = net(), junk
        with tracediff.record(tmp_path / side):
            model(tokens(), **{name: mask})
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").passed is passes


@pytest.mark.parametrize(("rate", "passes"), [(0.1, True), (0.3, False)])
def test_a_dropout_rate_counts_though_dropout_is_off(tmp_path, rate, passes):
    traces = (
        run(tmp_path / name, nn.Sequential(nn.Tanh(), nn.Dropout(p)), X, no_dropout=True)
        for name, p in (("a", 0.1), ("b", rate))
    )
    assert tracediff.compare(*traces).passed is passes


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.late_factor = net(), 1

    def forward(self, given, memory):
        return self.net(given) * (self.late_factor if given.shape[1] == 1 else 1) + memory.mean()


class Translator(nn.Module):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def forward(self, given, memory):
        return self.decoder(given, memory)


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (1.1, "fail")])
def test_a_decoder_that_one_side_runs_a_token_further_is_compared(tmp_path, factor, expected):
    given = tokens(batch=1, length=6).split([4, 1, 1], dim=1)
    whole = Translator(Function(lambda m, x: m.first(x)), Decoder())
    with tracediff.record(tmp_path / "a"):
        memory = whole.encoder(X)
        for chunk in given[:2]:
            whole(chunk, memory)
    encoder, decoder = Function(lambda m, x: m.first(x)), Decoder()
    decoder.late_factor = factor
    with tracediff.record(tmp_path / "b"):
        memory = encoder(X)
        for chunk in given:
            decoder(chunk, memory)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == expected

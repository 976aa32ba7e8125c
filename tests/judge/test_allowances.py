"""Each allowance for a correct port, with a real fault hidden behind it."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

import tracediff
from tests.judge.loops import batch, classifier, loss_on, only_at, outcome, train
from tests.toys import after, compared, net, run, tokens

pytestmark = pytest.mark.slow


def evaluating(*seeds, scale=1):
    return lambda model: [model(scale * batch(seed)[0]) for seed in seeds]


@pytest.mark.parametrize(
    ("evaluate", "expected"),
    [
        (evaluating(100, 102), "pass"),
        (evaluating(102, 100), "pass"),
        (evaluating(100, 101, 102, 103), "pass"),
        (evaluating(100, 101, scale=255), ("fail", "inputs", 8)),
        (evaluating(100, 200), ("fail", "inputs", 8)),
    ],
    ids=["fewer", "reordered", "more", "not normalised", "another batch"],
)
def test_evaluations_may_differ_in_number_but_not_in_their_data(tmp_path, evaluate, expected):
    reference = train(tmp_path / "a", at_end=evaluating(100, 101, 102))
    assert outcome(reference, train(tmp_path / "b", at_end=evaluate)) == expected


def scaled_training(path, overflows_at, rate=0.1):
    model = classifier()
    optimizer, scaler = torch.optim.SGD(model.parameters(), rate), torch.amp.GradScaler("cpu")
    with tracediff.record(path):
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(loss_on(model, *batch(step))).backward()
            if step in overflows_at:
                model[0].weight.grad.fill_(torch.inf)
            scaler.step(optimizer)
            scaler.update()
    return path


@pytest.mark.parametrize(
    ("overflows_at", "rate", "verdict"),
    [({0}, 0.1, "pass"), ({0}, 0.2, "fail"), ({0, 1}, 0.1, "fail"), (set(), 0.1, "fail")],
)
def test_a_skipped_step_excuses_no_other(tmp_path, overflows_at, rate, verdict):
    traces = (
        scaled_training(tmp_path / "a", {0}),
        scaled_training(tmp_path / "b", overflows_at, rate),
    )
    assert tracediff.compare(*traces).verdict == verdict


def train_then_sample(path, seed, factor=1):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracediff.record(path):
        for _ in range(4):
            optimizer.zero_grad()
            model(tokens()).square().mean().backward()
            optimizer.step()
        after(model, lambda y: factor * y)
        given = tokens(batch=1, length=4)
        generator = torch.Generator().manual_seed(seed)
        for _ in range(3):
            chances = model(given)[:, -1].softmax(-1)
            given = torch.cat([given, torch.multinomial(chances, 1, generator=generator)], 1)
    return path


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.1, "fail")])
def test_tokens_that_part_after_training_excuse_nothing_before_them(tmp_path, factor, verdict):
    reference = train_then_sample(tmp_path / "a", seed=0)
    candidate = train_then_sample(tmp_path / "b", seed=1, factor=factor)
    report = tracediff.compare(reference, candidate)
    assert report.verdict == verdict
    assert "the tokens part at position" in str(report)


def test_a_chaotic_training_that_stops_learning_does_not_pass(tmp_path):
    rule = torch.randn(16, 10, generator=torch.Generator().manual_seed(0))

    def data(step):
        x, _ = batch(step)
        return x, (x @ rule).argmax(1)

    def forget(step, model, _):
        model[2].weight.mul_(0.8 if step > 200 else 1)

    settings = {"steps": 300, "data": data, "lr": 0.05}
    reference = train(tmp_path / "a", **settings)
    candidate = train(tmp_path / "b", dtype=torch.bfloat16, after_update=forget, **settings)
    assert tracediff.compare(reference, candidate).verdict == "fail"


@pytest.mark.parametrize("weight", ["0.weight", "2.weight"])
def test_the_last_weights_may_drift_but_not_change_sign(tmp_path, weight):
    negate = only_at(7, lambda model, _: model.get_parameter(weight).neg_())
    candidate = train(tmp_path / "b", dtype=torch.bfloat16, after_update=negate)
    assert outcome(train(tmp_path / "a"), candidate) == ("fail", "updates", 7)


@pytest.mark.parametrize(("spoiled", "passes"), [(slice(6, 10), True), (slice(5, 6), False)])
def test_a_mask_that_the_inputs_confirm_covers_only_the_padding(tmp_path, spoiled, passes):
    class Masked(nn.Module):
        def forward(self, tokens, ignore_mask):
            return self.net(tokens) + self.junk

    is_padding = torch.arange(10) >= torch.tensor([[10], [6]])
    for side, junk in (("a", 0), ("b", 1)):
        model = Masked()
        model.net, model.junk = net(), torch.zeros(2, 10, 1)
        model.junk[1, spoiled] = junk
        run(tmp_path / side, model, tokens().masked_fill(is_padding, 0), is_padding)
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").passed is passes


def test_an_error_that_a_chaotic_loop_has_grown_cannot_be_judged(tmp_path):
    class Logistic(nn.Module):
        def forward(self, x):
            return 3.9 * x * (1 - x)

    start = 0.2 + 0.6 * torch.rand(8, 64, generator=torch.Generator().manual_seed(0))
    traces = (
        run(tmp_path / str(dtype), nn.Sequential(*(Logistic() for _ in range(60))), start.to(dtype))
        for dtype in (torch.float64, torch.float32)
    )
    report = tracediff.compare(*traces)
    assert report.verdict == "inconclusive"
    assert "cannot be judged: its error" in " ".join(str(report).split())


def test_losses_that_have_slowly_drifted_far_apart_cannot_be_judged(tmp_path):
    for name, drift in (("a", 0.0), ("b", 1e-5)):
        with tracediff.record(tmp_path / name):
            for step in range(100):
                loss = 1 + min(drift * (2**step - 1), 500 * drift * step)
                tracediff.log("loss", torch.tensor(loss), "loss")
                tracediff.step()
    report = tracediff.compare(tmp_path / "a", tmp_path / "b")
    assert report.verdict == "inconclusive"
    assert "drifted too far apart" in " ".join(str(report).split())


@pytest.mark.parametrize(("spoiled", "passes"), [(2, True), (0, False)])
def test_tf32_is_allowed_only_from_the_call_that_used_it(tmp_path, spoiled, passes):
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), torch.randn(8, 32)
    reference = run(tmp_path / "a", model, x)
    after(model[spoiled], lambda y: y.half().float())
    trace = tracediff.open(run(tmp_path / "b", model, x))
    calls = {
        id: replace(call, precision="tfloat32" if call.path == "2" else "")
        for id, call in trace.calls.items()
    }
    assert tracediff.compare(reference, replace(trace, calls=calls)).passed is passes


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)
        self.b.load_state_dict({name: 1.02 * w for name, w in self.a.state_dict().items()})

    def forward(self, x):
        return self.a(x) - self.b(x)


class Mean(nn.Module):
    def forward(self, x):
        return x.mean()


def cancelling_product(_):
    first, second = nn.Linear(32, 32, bias=False), nn.Linear(32, 32, bias=False)
    common = nn.functional.normalize(torch.randn(32, 1), dim=0)
    first.weight.data = common @ torch.randn(1, 32) + 0.02 * first.weight.data
    second.weight.data -= second.weight.data @ common @ common.T
    return nn.Sequential(first, second)


def cancelling_mean(x):
    layer = nn.Linear(32, 32)
    layer.bias.data += 1e-3 - layer(x).mean().detach()
    return nn.Sequential(layer, Mean())


@pytest.mark.parametrize("build", [lambda _: Difference(), cancelling_product, cancelling_mean])
@pytest.mark.parametrize(("factor", "passes"), [(1, True), (-1, False)])
def test_code_that_cancels_may_lose_precision_but_not_be_grossly_wrong(
    tmp_path, build, factor, passes
):
    torch.manual_seed(0)
    x = torch.randn(8, 32)
    plant = partial(after, change=lambda y: factor * y + (factor < 0))
    assert compared(tmp_path, plant, torch.bfloat16, build(x), [x]).passed is passes


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (3, "fail")])
def test_a_relu_that_crosses_zero_may_turn_the_gradient_only_so_far(tmp_path, factor, verdict):
    (x, y), near = batch(0), torch.eye(8, 64)
    for name, nudge in (("a", -1e-8), ("b", 1e-8)):
        model = classifier()
        model[1] = nn.ReLU()
        after(model[0], lambda h, nudge=nudge: h - h.detach() * near + nudge * near)
        model[0].weight.register_hook(lambda g, name=name: g * (factor if name == "b" else 1))
        with tracediff.record(tmp_path / name):
            loss_on(model, x, y).backward()
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == verdict


@pytest.mark.parametrize(("kept", "verdict"), [(0.9, "pass"), (0.5, "fail")])
def test_momentum_may_be_kept_times_the_rate_but_not_decay_otherwise(tmp_path, kept, verdict):
    class Velocity(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                state = self.state[weight]
                state["momentum_buffer"] = (
                    kept * state.get("momentum_buffer", 0) + 0.1 * weight.grad
                )
                weight -= state["momentum_buffer"]

    traces = (
        train(tmp_path / kind.__name__, steps=3, optimizer=kind, lr=0.1, momentum=0.9)
        for kind in (torch.optim.SGD, Velocity)
    )
    assert tracediff.compare(*traces).verdict == verdict


@pytest.mark.parametrize(("size", "verdict"), [(0, "pass"), (0.01, "fail")])
def test_a_gradient_that_should_be_zero_may_be_rounding_and_no_more(tmp_path, size, verdict):
    for name, dtype in (("a", torch.float64), ("b", torch.float32)):
        model = nn.Sequential(*classifier(), nn.BatchNorm1d(10)).to(dtype)
        model[2].bias.register_hook(lambda g, name=name: g + size * (name == "b"))
        with tracediff.record(tmp_path / name):
            loss_on(model, *batch(0)).backward()
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == verdict


@pytest.mark.parametrize(("factor", "passes"), [(1 + 2**-8, True), (1.02, False)])
def test_bfloat16_may_round_a_constant_but_not_be_off_by_two_in_100(tmp_path, factor, passes):
    torch.manual_seed(0)
    model, plant = nn.Sequential(nn.Linear(32, 32)), partial(after, change=lambda y: factor * y)
    assert compared(tmp_path, plant, torch.bfloat16, model, [torch.randn(64, 32)]).passed is passes


@pytest.mark.parametrize(
    ("where", "factor", "passes"),
    [((0, 0), 1 + 2**-7, True), ((0, 0), 1.05, False), (..., 1.025, False)],
    ids=["rounded", "that element", "every element"],
)
def test_one_huge_element_hides_no_wrong_scale(tmp_path, where, factor, passes):
    torch.manual_seed(0)
    model, x, factors = nn.Sequential(nn.Linear(32, 32)), torch.randn(64, 32), torch.ones(64, 32)
    x[0, 0], model[0].weight.data[:, 0], factors[where] = 1000, torch.arange(32) == 0, factor
    plant = partial(after, change=lambda y: (factors * y).to(y.dtype))
    assert compared(tmp_path, plant, torch.bfloat16, model, [x]).passed is passes


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.15, False), (1.3, False)])
def test_a_relu_that_lets_little_through_hides_no_wrong_scale(tmp_path, factor, passes):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 256), nn.ReLU()), torch.randn(64, 32)
    model[0].bias.data = torch.tensor([-1.2, -3.6]).repeat(128)
    plant = lambda m: after(m[1], lambda y: factor * y)  # noqa: E731
    assert compared(tmp_path, plant, torch.bfloat16, model, [x]).passed is passes


@pytest.mark.parametrize("factor", [1, 1.5])
def test_a_stage_is_judged_by_the_rounding_seen_on_the_way_to_it(tmp_path, factor):
    def plant(model):
        after(model.blocks[1].down, lambda y: y.bfloat16())
        model.blocks[1].register_forward_hook(lambda _, __, y: factor * y)

    report = compared(tmp_path, plant, stages=["logits"])
    assert report.passed == (factor == 1), str(report)
    assert [tensor["stage"] for tensor in report.to_dict()["tensors"]] == ["logits"]

"""Trainings, correct or faulty, each of which one of the judge's numbers is there for."""

import inspect
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import tracediff
from benchmarks.ports.in_process import checked
from tests.judge.controls.pairs import HALF, Code, leaking, looped_sum, randn, seeded, verdict
from tests.judge.loops import batch, classifier, loss_on, nothing, train
from tracediff.judge.noise.training import most_lost_in_norm
from tracediff.measure.measurement import Measurement

pytestmark = pytest.mark.slow
cross_entropy = nn.functional.cross_entropy


def mlp(width=32, depth=1, activation=nn.ReLU, norm=nn.Identity):
    def build():
        blocks = ((nn.Linear(width, width), norm(width), activation()) for _ in range(depth))
        return nn.Sequential(*(x for block in blocks for x in block), nn.Linear(width, 10))

    return build


def trained(
    path,
    build,
    *,
    steps=1,
    dtype=torch.float32,
    autocast=None,
    rows=16,
    width=32,
    optimizer=torch.optim.AdamW,
    loss=cross_entropy,
    micro_batches=1,
    data=None,
    prepare=nothing,
    before_update=nothing,
    evaluates=False,
    record=None,
    **settings,
):
    model = seeded(build).to(dtype)
    prepare(model)
    optimizer = optimizer(model.parameters(), **{"lr": 1e-2} | settings)
    data = data or (lambda n: randn(rows, width, seed=n))
    with tracediff.record(path, **record or {}):
        for step in range(steps):
            optimizer.zero_grad()
            for part in range(micro_batches):
                x = data(step * micro_batches + part)
                with torch.autocast("cpu", autocast, enabled=bool(autocast)):
                    logits = model(x.to(dtype))
                wide = logits.to(torch.promote_types(dtype, torch.float32))
                loss(wide, x[:, :10].argmax(1)).backward()
            with torch.no_grad():
                before_update(step, model, optimizer)
                optimizer.step()
        if evaluates:
            with torch.no_grad():
                model.eval()(data(1000).to(dtype))
    return path


def of_trainings(folder, build, port, **shared):
    """The verdict on a training against the same with the options in `port`."""
    reference = trained(folder / "a", build, **shared)
    return verdict(reference, trained(folder / "b", build, **shared | port))


def with_gradient(layer, change, name="weight"):
    return lambda model: getattr(model[layer], name).register_hook(change)


IN_HALF = {"dtype": HALF}
MIXED = {"autocast": HALF}
WIDER = {"dtype": torch.float64}


def test_zeros_that_rounding_makes_are_no_crossed_relus(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(32, 256), Code(lambda x: x - x.flip(-1)), nn.Linear(256, 10))

    port = IN_HALF | {"prepare": with_gradient(0, leaking(0.25))}
    assert of_trainings(tmp_path, build, port) != "pass"


def looped_cross_entropy(logits, targets):
    shifted = logits - logits.detach().amax(-1, keepdim=True)
    return (looped_sum(shifted.exp()).log() - shifted.gather(1, targets[:, None])[:, 0]).mean()


def test_a_loss_in_half_precision_excuses_no_wrong_gradient(tmp_path):
    port = {"loss": lambda *a: cross_entropy(*a).half(), "prepare": with_gradient(0, leaking(0.03))}
    assert of_trainings(tmp_path, mlp(activation=nn.Tanh), port) != "pass"


def test_a_mean_loss_may_be_summed_in_half_precision(tmp_path):
    def by_hand(logits, targets):
        losses = cross_entropy(logits.to(HALF), targets, reduction="none")
        return sum(losses.unbind()) / len(losses)

    assert of_trainings(tmp_path, mlp(), IN_HALF | {"loss": by_hand}, rows=128) == "pass"


class Shift(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = nn.Parameter(randn(width) / 10)

    def forward(self, x):
        return x + self.bias


def test_a_late_loss_may_not_jump(tmp_path):
    calls = iter(range(100))
    jumping = lambda *a: cross_entropy(*a) * (1.6 if next(calls) == 39 else 1)  # noqa: E731
    port = IN_HALF | {"loss": jumping}
    assert of_trainings(tmp_path, mlp(), port, steps=40, lr=2e-2) == "fail"


def test_a_rate_that_is_a_little_off_is_not_taken_as_made_up_for(tmp_path):
    assert of_trainings(tmp_path, mlp(), MIXED | {"lr": 1.005 * 1e-3}, lr=1e-3) == "fail"


def test_a_decay_too_small_to_show_is_not_taken_as_done_by_hand(tmp_path):
    assert of_trainings(tmp_path, mlp(), {"weight_decay": 0.0}, lr=1e-5) == "fail"


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad.sign()


def test_a_sum_of_16_losses_is_no_loss_scale(tmp_path):
    port = {"loss": lambda *given: cross_entropy(*given) * 16}
    assert of_trainings(tmp_path, mlp(), port, optimizer=SignDescent) == "fail"


@pytest.mark.parametrize("surprises", [0, 1])
def test_a_softmax_over_a_large_vocabulary_may_be_a_plain_loop(tmp_path, surprises):
    def confident():
        model = nn.Sequential(nn.Linear(32, 32000))
        model[0].weight.data /= 10
        model[0].bias.data[0] += 15.3 if surprises else 14
        return model

    targets = (torch.arange(32) < surprises).long()
    port = {"loss": lambda logits, _: looped_cross_entropy(logits, targets)}
    shared = {"loss": lambda logits, _: cross_entropy(logits, targets), "rows": 32}
    assert of_trainings(tmp_path, confident, port, optimizer=torch.optim.SGD, **shared) == "pass"


@pytest.mark.parametrize("port", [MIXED, WIDER], ids=["autocast", "float64"])
def test_a_lone_bias_before_a_norm_has_a_gradient_of_noise(tmp_path, port):
    def build():
        return nn.Sequential(
            nn.Linear(32, 128), Shift(128), *mlp(128, 1, nn.Tanh, nn.BatchNorm1d)()[1:]
        )

    assert of_trainings(tmp_path, build, port, rows=512, steps=2) == "pass"


def test_a_relu_may_cross_in_a_forward_pass_that_was_not_recorded(tmp_path):
    shared = at_zero(0, 1) | {"rows": 2048, "record": {"stages": ["parameters", "gradients"]}}
    assert of_trainings(tmp_path, mlp(), at_zero(0, -1), **shared) == "pass"


def test_a_gradient_may_turn_further_than_it_may_grow(tmp_path):
    port = MIXED | {"prepare": with_gradient(0, lambda gradient: 1.1 * gradient)}
    assert of_trainings(tmp_path, mlp(activation=nn.Tanh), port) == "fail"


@pytest.mark.parametrize("change", [lambda g: 2.2 * g, lambda g: g.flip(0)], ids=["size", "order"])
def test_a_wrong_gradient_does_not_pass_for_the_rounding_of_a_deep_net(tmp_path, change):
    port = MIXED | {"prepare": with_gradient(0, change)}
    assert of_trainings(tmp_path, mlp(32, 14, norm=nn.BatchNorm1d), port) == "inconclusive"


@pytest.mark.parametrize(("factor", "expected"), [(1, "pass"), (2.2, "fail")])
def test_check_settles_the_gradients_of_a_deep_net(tmp_path, factor, expected):
    def backward(autocasts, factor=1):
        model, x = seeded(mlp(32, 14, norm=nn.BatchNorm1d)), randn(16, 32)
        model[0].weight.register_hook(lambda gradient: factor * gradient)
        with torch.autocast("cpu", HALF, enabled=autocasts):
            logits = model(x)
        cross_entropy(logits.float(), torch.arange(16) % 10).backward()

    found = checked(lambda: backward(False), lambda: backward(True, factor), tmp_path)
    assert found.verdict == expected


def test_a_small_gradient_of_a_deep_net_is_not_taken_for_noise(tmp_path):
    shrunk = with_gradient(-1, lambda gradient: gradient / 8, "bias")
    lost = with_gradient(-1, lambda gradient: gradient.flip(0) / 8, "bias")
    deep = mlp(32, 24, nn.Tanh, nn.BatchNorm1d)
    assert of_trainings(tmp_path, deep, MIXED | {"prepare": lost}, prepare=shrunk) != "pass"


def adam_then(change):
    """An AdamW that ends each step with `change(its state, its first weight, that one's step)`."""

    class AdamW(torch.optim.AdamW):
        def step(self):
            weight = self.param_groups[0]["params"][0]
            before = weight.clone()
            inspect.unwrap(torch.optim.AdamW.step)(self)
            change(self.state[weight], weight, weight - before)

    return AdamW


def test_a_momentum_that_is_two_percent_too_large_fails(tmp_path):
    port = MIXED | {"optimizer": adam_then(lambda state, *_: state["exp_avg"].mul_(1.02))}
    assert of_trainings(tmp_path, mlp(activation=nn.Tanh), port) == "fail"


def test_poor_gradients_excuse_no_steps_that_go_far_the_wrong_way(tmp_path):
    chosen = (torch.arange(32) + torch.arange(32)[:, None]) % 16 < 7
    port = MIXED | {"optimizer": adam_then(lambda _, weight, step: weight.sub_(4 * step * chosen))}
    assert of_trainings(tmp_path, mlp(32, 6, norm=nn.BatchNorm1d), port) == "fail"


def test_running_statistics_take_in_the_rounding_of_half_precision(tmp_path):
    assert of_trainings(tmp_path, mlp(32, 2, nn.Tanh, nn.BatchNorm1d), IN_HALF, steps=2) == "pass"


def test_many_micro_batches_hide_no_wrong_running_variance(tmp_path):
    def inflate(norm, _):
        norm.running_var.data *= 1.04

    port = IN_HALF | {"prepare": lambda model: model[1].register_forward_pre_hook(inflate)}
    assert of_trainings(tmp_path, mlp(norm=nn.BatchNorm1d), port, micro_batches=40) == "fail"


def test_an_evaluation_shows_the_noisy_bias_that_a_batch_norm_hid(tmp_path):
    model = mlp(32, 1, nn.Tanh, nn.BatchNorm1d)
    assert of_trainings(tmp_path, model, WIDER, steps=8, evaluates=True, eps=1e-12) == "pass"


def test_clipping_that_begins_late_may_have_another_eps(tmp_path):
    def clipping(eps):
        def clip(step, model, _):
            norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
            for weight in model.parameters() if step >= 6 else ():
                weight.grad *= 0.01 / (norm + eps)

        return {"before_update": clip}

    shared = {"data": lambda n: randn(4096, 32, seed=n) / 30, "steps": 8, "lr": 10.0}
    shared |= clipping(1e-6) | {"optimizer": torch.optim.SGD}
    assert of_trainings(tmp_path, mlp(), clipping(0), **shared) == "pass"


def at_zero(step, side):
    """In that step, one input of the first ReLU is so near zero that rounding picks its side."""

    def prepare(model):
        steps = itertools.count()

        def move(_, given):
            (x,) = given
            is_chosen = (torch.arange(x.numel()).view_as(x) == 0) & (next(steps) == step)
            return torch.where(is_chosen, x - x.detach() + side * 1e-9, x)

        model[2].register_forward_pre_hook(move)

    return {"prepare": prepare}


@pytest.mark.parametrize(("rows", "expected"), [(512, "pass"), (16, "inconclusive")])
def test_a_training_drifts_once_a_relu_has_crossed(tmp_path, rows, expected):
    shared = at_zero(5, 1) | {"rows": rows, "lr": 3e-2, "steps": 12}
    assert of_trainings(tmp_path, mlp(), WIDER | at_zero(5, -1), **shared) == expected


def test_a_training_that_rounding_has_parted_at_once_is_open(tmp_path):
    deep = mlp(32, 12, norm=nn.BatchNorm1d)
    assert of_trainings(tmp_path, deep, MIXED, steps=6) == "inconclusive"


def test_an_update_that_is_half_lost_is_no_crossed_relu(tmp_path):
    def halve(step, model, _):
        for weight in model.parameters() if step >= 5 else ():
            weight.grad /= 2

    port = WIDER | {"before_update": halve}
    assert of_trainings(tmp_path, mlp(), port, steps=8, optimizer=torch.optim.SGD) == "fail"


def test_weights_may_drift_far_apart_while_their_outputs_stay_alike(tmp_path):
    shared = at_zero(5, 1) | {"width": 64, "rows": 512, "steps": 200, "lr": 5e-2}
    assert of_trainings(tmp_path, mlp(64, 3), WIDER | at_zero(5, -1), **shared) != "fail"


def test_an_optimizer_that_takes_a_sign_may_flip_a_step(tmp_path):
    class Lion(SignDescent):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                momentum = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                weight -= self.defaults["lr"] * momentum.lerp(weight.grad, 0.1).sign()
                momentum.lerp_(weight.grad, 0.01)

    def cancelling(error):
        """In step 1, one element's gradient and momentum cancel but for rounding."""
        values, first = iter([1.0, -0.09 * (1 + error)]), torch.tensor([0])
        change = lambda g: g.flatten().index_fill(0, first, next(values)).view_as(g)  # noqa: E731
        return {"prepare": with_gradient(0, change)}

    shared = cancelling(1e-6) | {"optimizer": Lion, "steps": 2}
    assert of_trainings(tmp_path, mlp(), cancelling(-1e-6), **shared) == "pass"


def test_the_losses_of_micro_batches_are_judged_by_their_total(tmp_path):
    def side(path, parts, offset):
        model = seeded(mlp())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with tracediff.record(path):
            for x in randn(16, 32).chunk(parts):
                ((cross_entropy(model(x), x[:, :10].argmax(1)) + offset) / parts).backward()
            optimizer.step()
        return path

    assert verdict(side(tmp_path / "a", 1, 0), side(tmp_path / "b", 2, 1.5e-4)) == "fail"


def test_an_optimizers_settings_may_have_been_rounded(tmp_path):
    betas = float(np.float32(0.9)), float(np.float32(0.999))
    traces = train(tmp_path / "a"), train(tmp_path / "b", betas=betas)
    assert tracediff.compare(*traces).verdict == "pass"


def test_a_schedule_may_be_worked_out_in_float32(tmp_path):
    def warming_up(number):
        def set_rate(step, _, optimizer):
            optimizer.param_groups[0]["lr"] = float(number(1) - number(1 - 1e-4 * (step + 1)))

        return train(tmp_path / number.__name__, before_update=set_rate)

    assert tracediff.compare(warming_up(float), warming_up(np.float32)).verdict == "pass"


def test_clamps_that_rounding_crosses_turn_a_gradient(tmp_path):
    def side(path, is_half):
        torch.manual_seed(0)
        blocks = ((nn.Linear(32, 32), nn.LayerNorm(32), nn.Hardtanh()) for _ in range(6))
        model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(32, 10))
        given = torch.randn(16, 32, generator=torch.Generator().manual_seed(0))
        with tracediff.record(path), torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            nn.functional.cross_entropy(model(given).float(), torch.arange(16) % 10).backward()
        return path

    traces = side(tmp_path / "a", is_half=False), side(tmp_path / "b", is_half=True)
    assert tracediff.compare(*traces).verdict == "pass"


def test_a_loss_that_falls_to_nothing_keeps_its_absolute_error(tmp_path):
    options = {"steps": 150, "data": lambda _: batch(0), "lr": 0.1}
    traces = (
        train(tmp_path / "a", **options),
        train(tmp_path / "b", dtype=torch.bfloat16, **options),
    )
    assert tracediff.compare(*traces).verdict == "pass"


def test_a_state_may_be_rounded_to_bfloat16_in_every_step(tmp_path):
    options = {"steps": 3, "optimizer": torch.optim.SGD, "momentum": 0.9, "dtype": torch.bfloat16}
    traces = train(tmp_path / "a", **options), train(tmp_path / "b", foreach=True, **options)
    assert tracediff.compare(*traces).verdict == "pass"


@pytest.mark.parametrize(
    ("factors", "place"), [((2, 2), "loss"), ((2, 3), "2.weight"), ((1.05, 1.05), "2.weight")]
)
def test_the_loss_is_blamed_only_for_one_large_factor_on_all_gradients(tmp_path, factors, place):
    def side(path, factors):
        model = classifier()
        for layer, factor in zip((model[0], model[2]), factors, strict=True):
            layer.weight.register_hook(lambda gradient, factor=factor: factor * gradient)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with tracediff.record(path):
            for step in range(2):
                loss_on(model, *batch(step)).backward()
            optimizer.step()
        return path

    report = tracediff.compare(side(tmp_path / "a", (1, 1)), side(tmp_path / "b", factors))
    assert report.first_divergence.reference == place


def test_a_backward_pass_may_round_where_the_forward_one_was_exact(tmp_path):
    def side(path, change):
        model = classifier()
        model[0].weight.register_hook(change)
        with tracediff.record(path), torch.autocast("cpu", torch.bfloat16):
            loss_on(model, *batch(0)).backward()
        return path

    rounded = lambda g: (g * 1.01).bfloat16().float() / 1.01  # noqa: E731
    traces = side(tmp_path / "a", torch.clone), side(tmp_path / "b", rounded)
    assert tracediff.compare(*traces).verdict == "pass"


def test_the_norm_of_a_huge_embedding_excuses_no_gross_clipping():
    """Llama 3's is too large to record here, and by its size alone could lose its whole norm."""
    gradient = Measurement(elements=128256 * 4096, reference_size=1.0, candidate_size=1.0)
    assert most_lost_in_norm([gradient]) < 0.25


def test_adams_bias_correction_may_be_worked_out_in_float32(tmp_path):
    exact, rounded = 1 - 0.999, float(1 - np.float32(0.999))
    factor = (rounded / exact) ** 0.5
    port = {"optimizer": adam_then(lambda _, weight, step: weight.add_((factor - 1) * step))}
    assert of_trainings(tmp_path, mlp(), port, lr=1.0) == "pass"


def test_losses_that_only_one_side_divides_are_blamed_if_the_gradients_differ(tmp_path):
    port = {"loss": lambda *given: cross_entropy(*given) / 2}
    sides = (
        trained(tmp_path / str(n), mlp(), micro_batches=2, **x) for n, x in enumerate(({}, port))
    )
    assert tracediff.compare(*sides).first_divergence.stage == "loss"


def test_a_state_that_is_lost_late_in_half_precision_fails(tmp_path):
    steps = itertools.count()
    forget = adam_then(lambda state, *_: state["exp_avg"].mul_(next(steps) < 80))
    shared = IN_HALF | {"steps": 81, "record": {"steps": [80]}}
    assert of_trainings(tmp_path, mlp(), {"optimizer": forget}, **shared) == "fail"

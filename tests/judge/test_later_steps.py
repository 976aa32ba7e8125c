"""What a program does after the steps that are kept in full."""

import copy
import math

import pytest
import torch
from torch import nn

import tracediff
from tests.judge.loops import batch, classifier, loss_on, only_at, outcome, train
from tests.toys import after

pytestmark = pytest.mark.slow


def evaluate(model):
    model(batch(100)[0].to(model[0].weight.dtype))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return train(tmp_path_factory.mktemp("later") / "reference", at_end=evaluate)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_another_precision_passes(reference, tmp_path, dtype):
    assert outcome(reference, train(tmp_path, dtype=dtype, at_end=evaluate)) == "pass"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: after(model, lambda y: y * math.nan),
        lambda model: after(model, torch.zeros_like),
        lambda model: model.load_state_dict(classifier().state_dict()),
    ],
    ids=["NaN", "zeros", "the first checkpoint"],
)
def test_a_wrong_evaluation_fails(reference, tmp_path, spoil):
    candidate = train(tmp_path, at_end=lambda model: (spoil(model), evaluate(model)))
    assert outcome(reference, candidate)[0] == "fail"


def test_an_evaluation_on_one_side_only_is_unused(reference, tmp_path):
    report = tracediff.compare(reference, train(tmp_path))
    assert report.passed
    assert report.to_dict()["ledger"]["unused"] == 1


def test_other_data_in_a_late_step_fails_there(reference, tmp_path):
    candidate = train(tmp_path, data=lambda step: batch(step % 6), at_end=evaluate)
    assert outcome(reference, candidate) == ("fail", "inputs", 6)


@pytest.mark.parametrize("steps", [5, 11])
def test_another_number_of_steps_fails(reference, tmp_path, steps):
    assert outcome(reference, train(tmp_path, steps=steps, at_end=evaluate))[0] == "fail"


def test_a_last_update_that_nothing_follows_is_still_judged(tmp_path):
    wiped = only_at(7, lambda model, _: model[2].weight.zero_())
    traces = train(tmp_path / "a"), train(tmp_path / "b", after_update=wiped)
    assert outcome(*traces) == ("fail", "updates", 7)


def test_a_loss_cannot_creep_away_by_raising_its_own_allowance(tmp_path):
    def creep(step, model, _):
        model[2].weight.mul_(1 + 1e-6 * 2**step)

    traces = train(tmp_path / "a", steps=24), train(tmp_path / "b", steps=24, after_update=creep)
    assert outcome(*traces)[0] == "fail"


def by_hand(path, rate, steps=40):
    model = classifier()
    with tracediff.record(path):
        for step in range(steps):
            loss_on(model, *batch(step)).backward()
            for weight in model.parameters():
                weight.data -= rate * weight.grad
                weight.grad = None
    return path


def test_updates_by_hand_are_steps_and_do_not_fill_the_disk(tmp_path):
    trace = tracediff.open(by_hand(tmp_path, 0.1))
    assert {entry.step for entry in trace if entry.stage == "loss"} == set(range(40))
    assert {entry.step for entry in trace if entry.stage == "gradients"} == {0, 1, 2}


@pytest.mark.parametrize(("rate", "expected"), [(0.1, "pass"), (0.2, ("fail", "updates", 0))])
def test_a_single_update_by_hand_is_judged(tmp_path, rate, expected):
    assert outcome(by_hand(tmp_path / "a", 0.1, 1), by_hand(tmp_path / "b", rate, 1)) == expected


@pytest.mark.parametrize(("decay", "verdict"), [(0.9, "pass"), (0.1, "fail")])
def test_a_weight_average_is_judged(tmp_path, decay, verdict):
    def averaged(path, decay):
        average = classifier()

        def follow(_, model, __):
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight, 1 - decay)

        return train(path, after_update=follow, at_end=lambda _: evaluate(average))

    traces = averaged(tmp_path / "a", 0.9), averaged(tmp_path / "b", decay)
    assert tracediff.compare(*traces).verdict == verdict


@pytest.mark.parametrize(("momentum", "verdict"), [(0.1, "pass"), (0.9, "fail")])
def test_calibration_statistics_are_judged(tmp_path, momentum, verdict):
    for name, given in (("a", 0.1), ("b", momentum)):
        model = nn.Sequential(classifier(), nn.BatchNorm1d(10, momentum=given))
        with tracediff.record(tmp_path / name), torch.no_grad():
            for step in range(50):
                model(batch(step)[0])
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == verdict
    assert sum(call.brief for call in tracediff.open(tmp_path / "a").calls.values()) == 17


def test_a_model_that_is_built_anew_on_resuming_still_pairs(tmp_path):
    for name, resumed_at in (("a", None), ("b", 5)):
        model = classifier()
        with tracediff.record(tmp_path / name):
            for step in range(8):
                model = copy.deepcopy(model) if step == resumed_at else model
                model.zero_grad()
                loss_on(model, *batch(step)).backward()
                torch.optim.SGD(model.parameters(), 0.1).step()
    assert outcome(tmp_path / "a", tmp_path / "b") == "pass"


@pytest.mark.parametrize("spoiled_row", [None, 300])
def test_a_large_result_is_compared_by_its_fingerprint(tmp_path, spoiled_row):
    for name, dtype in (("a", torch.float32), ("b", torch.float64)):
        model = classifier(dtype)
        with tracediff.record(tmp_path / name), torch.no_grad():
            for step in range(6):
                if (name, step) == ("b", 5) and spoiled_row:
                    after(model, lambda y: y.index_fill(0, torch.tensor([spoiled_row]), 0.0))
                model(batch(step, rows=600)[0].to(dtype))
                tracediff.step()
    last = tracediff.open(tmp_path / "a").entries[-1]
    assert (last.shape, last.fingerprint_of) == ((600, 8), (600, 10))
    expected = ("fail", "logits", 5) if spoiled_row else "pass"
    assert outcome(tmp_path / "a", tmp_path / "b") == expected


@pytest.mark.parametrize("seed", [0, 2])
def test_a_long_chaotic_training_passes_while_its_mean_loss_agrees(tmp_path, seed):
    rule = torch.randn(16, 10, generator=torch.Generator().manual_seed(seed))

    def data(step):
        x, _ = batch(step)
        return x, (x @ rule).argmax(1)

    traces = (
        train(tmp_path / str(dtype), steps=300, dtype=dtype, data=data, lr=0.05)
        for dtype in (torch.float32, torch.bfloat16)
    )
    report = tracediff.compare(*traces)
    assert report.passed
    assert max(t["rel_l2"] for t in report.to_dict()["tensors"] if t["stage"] == "loss") > 0.25

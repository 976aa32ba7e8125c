"""Names state intent, and values show where two programs mean other things by one."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.results.programs import classifier, compared


def ending(finish):
    model, x = classifier()
    _result = finish(model(x), x)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda y, _: y.softmax(1), lambda y, _: y),
        (lambda y, _: y.argmax(1), lambda y, _: y.argmax(0)),
        (lambda y, _: y.sigmoid().T, lambda y, _: y.sigmoid().reshape(6, -1)),
        (lambda y, _: y.sigmoid(), lambda y, _: y.sigmoid().T),
        (lambda y, _: y.sigmoid(), lambda y, _: y.sigmoid()[:-1]),
        (lambda y, _: y.argmax(1).tolist(), lambda y, x: y[x[:, 0].argsort()].argmax(1).tolist()),
    ],
    ids=["forgotten", "axis", "reshaped", "transposed", "shorter", "unsorted"],
)
def test_one_name_is_compared_whatever_its_shape_or_source(tmp_path, right, wrong):
    assert compared(tmp_path, (ending, right), (ending, wrong)).first_divergence.stage == "results"


def test_two_keys_pair_across_containers(tmp_path):
    def reference():
        model, x = classifier()
        _found = {"spread": model(x).std(0)}

    def candidate(axis):
        model, x = classifier()
        _summary = {"spread": model(x).std(0, correction=axis)}

    assert compared(tmp_path / "right", [reference], (candidate, 1)).passed
    assert compared(tmp_path / "wrong", [reference], (candidate, 0)).verdict == "fail"


def test_a_name_may_mean_another_value_that_both_have(tmp_path):
    def reference():
        model, x = classifier()
        scores = model(x)
        _probabilities = scores.softmax(1)

    def candidate():
        model, x = classifier()
        scores = model(x).softmax(1)  # noqa: F841

    report = compared(tmp_path, [reference], [candidate])
    assert report.passed
    assert "each side has the other's under another name" in str(report)


def test_two_names_that_are_swapped_fail(tmp_path):
    def reference():
        model, x = classifier()
        _low, _high = model(x).aminmax(dim=1)

    def candidate():
        model, x = classifier()
        _high, _low = torch.aminmax(model(x), dim=1)

    assert compared(tmp_path, [reference], [candidate]).verdict == "fail"


def test_a_share_may_be_in_percent(tmp_path):
    def reference():
        model, x = classifier()
        _accuracy = (model(x).argmax(1) == 1).float().mean()

    def candidate():
        model, x = classifier()
        _accuracy = 100 * np.mean(model(x).numpy().argmax(1) == 1)

    assert compared(tmp_path, [reference], [candidate]).passed


def test_a_loss_may_be_a_module_on_one_side_only(tmp_path):
    def main(criterion):
        model, x = classifier()
        optimizer = torch.optim.SGD(model.requires_grad_().parameters(), 0.1)
        for rows in x.split(4):
            criterion(model(rows), rows[:, :6]).backward()
            optimizer.step()

    assert compared(tmp_path, (main, nn.MSELoss()), (main, nn.functional.mse_loss)).passed


class TestRunsThatDoNotLineUp:
    @staticmethod
    def batched():
        model, x = classifier()
        _returns = model(x).square().sum(1)

    @staticmethod
    def one_by_one(power):
        model, x = classifier()
        _totals = [float((model(row) ** power).sum()) for row in x]

    def test_they_pass_if_their_results_agree(self, tmp_path):
        report = compared(tmp_path, [self.batched], (self.one_by_one, 2))
        assert report.passed
        assert "judged by their results alone" in str(report)

    def test_they_fail_if_not(self, tmp_path):
        assert compared(tmp_path, [self.batched], (self.one_by_one, 4)).verdict == "fail"

    def test_a_result_that_nothing_answers_for_keeps_the_failure(self, tmp_path):
        def more():
            model, x = classifier()
            _returns = model(x).square().sum(1)
            _others = model(-x).square().sum(1)

        assert compared(tmp_path, [more], (self.one_by_one, 2)).verdict == "fail"


class TestAModelThatEndsEarlier:
    @staticmethod
    def script_goes_on():
        model, x = classifier()
        _probabilities = model(x).sigmoid()

    @staticmethod
    def model_goes_on(finish):
        model, x = classifier()
        _confidence = finish(model.append(nn.Sigmoid())(x))

    def test_it_passes_if_its_script_does_the_rest(self, tmp_path):
        assert compared(tmp_path, [self.script_goes_on], (self.model_goes_on, torch.clone)).passed

    def test_the_rest_may_not_be_done_twice(self, tmp_path):
        report = compared(tmp_path, [self.script_goes_on], (self.model_goes_on, torch.sigmoid))
        assert report.verdict == "fail"

    @pytest.mark.parametrize("finish", [lambda y: y.argmax(1), nn.functional.normalize])
    def test_results_that_would_hide_a_factor_do_not_answer_for_it(self, tmp_path, finish):
        def main(factor):
            model, x = classifier()
            model.register_forward_hook(lambda _, __, output: factor * output)
            _result = finish(model(x))

        assert compared(tmp_path, (main, 1.0), (main, 2.0)).verdict == "fail"


def test_a_key_pairs_across_files_though_a_variable_has_it_too(tmp_path):
    def reference():
        model, x = classifier()
        _found = {"spread": model(x).std(0), "peak": model(x).amax()}
        torch.save(_found, tmp_path / "found.pt")

    def candidate(correction):
        model, x = classifier()
        _kept = {"spread": model(x).std(0, correction=correction)}
        np.savez(tmp_path / "kept.npz", **_kept)

    assert compared(tmp_path / "right", [reference], (candidate, 1)).passed
    assert compared(tmp_path / "wrong", [reference], (candidate, 0)).verdict == "fail"


def test_lines_with_the_same_words_and_more_numbers_are_not_compared_by_place(tmp_path):
    def reference():
        model, x = classifier()
        print(f"peak {model(x).max():.4f}")

    def candidate():
        model, x = classifier()
        print(f"{model(x).min():.4f} peak {model(x).max():.4f}")

    assert compared(tmp_path, [reference], [candidate]).passed


def test_a_loss_and_its_gradients_answer_for_a_candidate_that_calls_no_module(tmp_path):
    def train(is_called, weight):
        torch.manual_seed(0)
        table = nn.Embedding(9, 4)
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        rows = table if is_called else table.weight.__getitem__
        for _ in range(3):
            optimizer.zero_grad()
            (rows(torch.arange(4)) * rows(torch.arange(4, 8)) * weight).sum().backward()
            optimizer.step()

    assert compared(tmp_path / "right", (train, True, 1), (train, False, 1)).passed
    assert compared(tmp_path / "wrong", (train, True, 1), (train, False, 1.01)).verdict == "fail"


def test_results_of_other_names_answer_for_two_runs_that_the_candidate_batches(tmp_path):
    def reference():
        model, x = classifier()
        _guided = 3 * model(x) - 2 * model(-x)

    def candidate(weight):
        model, x = classifier()
        ours, theirs = model(torch.cat([x, -x])).chunk(2)
        _mixed = theirs + weight * (ours - theirs)

    assert compared(tmp_path / "right", [reference], (candidate, 3)).passed
    assert not compared(tmp_path / "wrong", [reference], (candidate, 2)).passed


def test_a_few_printed_values_do_not_answer_for_the_rest(tmp_path):
    def reference():
        model, x = classifier()
        result = model(x).tanh().flatten()
        print(result[-4:])

    def candidate(first):
        model, x = classifier()
        result = torch.cat([first * model(x[:8]).tanh(), model(x[8:]).tanh()]).flatten()
        print(result[-4:].numpy())

    assert compared(tmp_path / "right", [reference], (candidate, 1)).passed
    assert not compared(tmp_path / "wrong", [reference], (candidate, 0.9)).passed

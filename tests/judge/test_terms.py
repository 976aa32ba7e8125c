"""An allowance is a formula of named terms, which the report prints."""

import operator

import pytest
import torch
from click.testing import CliRunner

import tracediff
from tests.judge.loops import train
from tests.toys import compared, logged, net, run
from tracediff.cli import main
from tracediff.judge import judging
from tracediff.judge.model import Check, Problem, Quantity, Reason
from tracediff.judge.noise.allowance import Measure, Noise, TermName, term
from tracediff.judge.noise.sources import Estimated
from tracediff.judge.rules import rule_on
from tracediff.pipeline import result_of
from tracediff.report.content import wording

OPERATORS = {"start": lambda _, value: value, "times": operator.mul, "plus": operator.add}


def total(terms):
    figure = None
    for own in terms:
        figure = OPERATORS[own.operator](figure, own.value)
    return figure


def test_only_the_side_of_a_floor_that_decides_a_figure_is_among_its_terms():
    rounding, given = term(TermName.ROUNDING, 2.0), term(TermName.INPUT_ERROR, Noise(1, 5, 0))
    allowed = rounding.at_least(given).times(TermName.ONE_CALL, 3).plus(TermName.LONG_SUM, 1.0)
    assert allowed.limit == Noise(7, 16, 7)
    assert [own.name for own in allowed.terms(Measure.TYPICAL)] == [
        "rounding",
        "one_call",
        "long_sum",
    ]
    assert allowed.terms(Measure.WORST)[0].name == "input_error"
    capped = allowed.at_most(term(TermName.CEILING, 10.0))
    assert [own.name for own in capped.terms(Measure.WORST)] == ["ceiling"]
    assert total(capped.terms(Measure.SCALE)) == 7


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16])
def trainings(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainings")
    return train(folder / "a"), train(folder / "b", dtype=request.param)


def test_the_terms_of_every_check_add_up_to_its_limit(trainings):
    rulings = result_of(trainings[0], trainings[1:]).worst.judgement.rulings
    checks = [check for ruling in rulings for check in ruling.checks if check.allowance]
    stages = {ruling.entry.stage for ruling in rulings if ruling.checks[0].allowance}
    assert stages >= {"inputs", "parameters", "logits", "loss", "gradients", "optimizer", "updates"}
    for check in checks:
        is_update = check.quantity is Quantity.UPDATED_ELEMENTS
        assert total(check.terms) == (check.allowance.limit.typical if is_update else check.allowed)


def test_asking_for_an_allowance_changes_no_later_one(trainings, monkeypatch):
    once = tracediff.compare(*trainings).to_dict()["tensors"]

    def twice(context, noise):
        Estimated().allowance(context)
        rule_on(context, noise)
        return rule_on(context, noise)

    monkeypatch.setattr(judging, "rule_on", twice)
    assert tracediff.compare(*trainings).to_dict()["tensors"] == once


def test_one_tensor_is_shown_with_its_terms(tmp_path):
    traces = [str(run(tmp_path / side, net())) for side in "ab"]
    shown = CliRunner().invoke(main, ["compare", *traces, "--tensor", "blocks.0.up:output"])
    assert "1.5e-05 = 9.5e-07 for the type's rounding, times 16 for one call" in shown.stdout


def test_the_json_report_has_the_terms(tmp_path):
    tensors = compared(tmp_path, dtype=torch.bfloat16).to_dict()["tensors"]
    [check] = [tensor["check"] for tensor in tensors if tensor["reference"] == "head:output"]
    given, gain, *rest = check["terms"]
    assert all(own["value"] == 1 for own in rest)
    assert (given["name"], gain) == (
        "input_error",
        {"operator": "times", "name": "one_call", "value": 5},
    )
    assert check["allowed"] == 5 * given["value"]


def test_a_baseline_is_another_source_of_the_same_terms(tmp_path):
    reference = run(tmp_path / "a", net())
    baseline, candidate = (run(tmp_path / side, net().bfloat16()) for side in "bc")
    tensors = tracediff.compare(reference, candidate, baseline=baseline).to_dict()["tensors"]
    [check] = [tensor["check"] for tensor in tensors if tensor["reference"] == "head:output"]
    assert [own["name"] for own in check["terms"]] == ["measured", "sources_share", "noise_margin"]
    assert check["allowed"] == pytest.approx(3 * check["observed"])


def test_a_given_tolerance_has_no_terms(tmp_path):
    traces = [logged(tmp_path / side, x=torch.ones(4)) for side in "ab"]
    [tensor] = tracediff.compare(*traces, tol="all:rel_l2=0.1").to_dict()["tensors"]
    assert tensor["check"]["terms"] == []
    assert wording.allowance_text(Check(Quantity.REL_L2, 0.0, 0.1)) is None


@pytest.mark.parametrize(
    ("names", "words"),
    [(TermName, wording.TERMS), (Reason, wording.REASONS), (Problem, wording.PROBLEMS)],
)
def test_all_that_the_judge_can_say_has_its_words(names, words):
    assert set(names) == set(words)

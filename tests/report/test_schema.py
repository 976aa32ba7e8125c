import json

import pytest
from jsonschema import Draft202012Validator, ValidationError

import tracediff
from tests.report.dumps import HOSTILE, compare
from tests.report.schema import CLOSED, TEXT, validate
from tracediff.judge.model import Status, Verdict
from tracediff.trace.stages import Stage


def test_the_schema_is_valid_and_knows_every_name():
    Draft202012Validator.check_schema(json.loads(TEXT))
    named = CLOSED["$defs"] | CLOSED["$defs"]["tensor"]["properties"]
    for name, kind in {"stage": Stage, "verdict": Verdict}.items():
        assert CLOSED["$defs"][name]["enum"] == list(kind)
    assert named["status"]["enum"] == list(Status)


@pytest.mark.parametrize("traces", ["models", "training", "hostile", "awkward"])
def test_reports_follow_the_schema(request, traces):
    output = compare(*request.getfixturevalue(traces), "--json", "-").stdout
    validate(json.loads(output, parse_constant=pytest.fail))


def test_the_schema_rejects_a_report_that_lacks_a_figure(models):
    report = tracediff.compare(*models[:2]).to_dict()
    del report["tensors"][0]["max_abs"]
    with pytest.raises(ValidationError):
        Draft202012Validator(json.loads(TEXT)).validate(report)


def test_names_are_kept_exactly(hostile):
    report = json.loads(compare(*hostile, "--json", "-").stdout)
    assert report["first_divergence"]["reference"] == HOSTILE

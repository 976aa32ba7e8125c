import pytest

from tracediff.config.tolerances import Tolerance, ToleranceRule, name_matches, tolerance_for
from tracediff.errors import TracediffError
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage


def entry(name="x", stage=Stage.LOGITS):
    about = {"id": 0, "step": 0, "dtype": "float32", "shape": (), "role": Role.OUTPUT}
    return Entry(name=name, path=name.partition(":")[0], stage=stage, **about)


def merged(*options):
    return tolerance_for(map(ToleranceRule.parse, options), entry())


@pytest.mark.parametrize(
    ("option", "stage", "pattern", "values"),
    [
        ("logits:atol=1e-4,rtol=0", "logits", None, {"atol": 1e-4, "rtol": 0}),
        (" Logits : ATOL = 1 , rel-l2=.5, ", "logits", None, {"atol": 1, "rel_l2": 0.5}),
        ("all:exact=TRUE,equal_nan", None, None, {"exact": True, "equal_nan": True}),
        ("loss:*:ignore=no", "loss", None, {"ignore": False}),
        ("activations: *.mlp :argmax", "activations", "*.mlp", {"argmax": True}),
        ("activations:fc:output:max_abs=1", "activations", "fc:output", {"max_abs": 1}),
        ("model.fc:input:max_abs=1", None, "model.fc:input", {"max_abs": 1}),
        ("params/fc:mismatch_fraction=1", None, "params/fc", {"mismatch_fraction": 1}),
    ],
)
def test_options_are_read_as_people_write_them(option, stage, pattern, values):
    rule = ToleranceRule.parse(option)
    assert (rule.stage, rule.pattern, rule.values) == (stage, pattern, values)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        *(
            (option, "Write STAGE:KEY=VALUE")
            for option in ("", "atol=1", "loss:", "loss:,", ":a=1")
        ),
        ("logit:atol=1", "unknown stage 'logit'. Did you mean 'logits'"),
        ("zzz:atol=1", "Choose from: inputs, .*, all"),
        ("logits:atoll=1", "'atoll'. Did you mean 'atol'"),
        *((f"loss:atol={bad}", "must be a number from 0 up") for bad in ("-1", "nan", "inf", "1%")),
        ("loss:atol", "must be a number from 0 up, such as 1e-5, not ''"),
        ("loss:exact=maybe", "must be true or false"),
        ("loss:mismatch_fraction=5", "give 0.01 for 1%"),
        ("loss:exact,atol=1", "both exact and approximate"),
        ("loss:atol=1,atol=2", "gives atol twice"),
        ("loss:atol=1,ATOL=2", "gives atol twice"),
        ("logits:atol=1,loss:atol=2", "Give --tol once for each"),
    ],
)
def test_bad_options_say_what_to_write(option, message):
    with pytest.raises(TracediffError, match=message):
        ToleranceRule.parse(option)


def test_a_pattern_beats_a_stage_which_beats_all_in_any_order():
    options = ["logits:x:atol=3", "logits:atol=2,rtol=2", "all:atol=1,rtol=1,max_abs=1"]
    assert merged(*options) == merged(*options[::-1]) == Tolerance(atol=3, rtol=2, max_abs=1)
    assert merged("loss:atol=1", "logits:other:atol=1") == Tolerance()


def test_exact_and_approximate_replace_each_other():
    assert merged("all:atol=1,equal_nan", "logits:exact") == Tolerance(exact=True, equal_nan=True)
    assert merged("all:exact", "logits:atol=1") == Tolerance(atol=1)


def test_a_rule_may_use_the_name_of_either_side():
    rules = [ToleranceRule.parse("all:head:ignore")]
    assert tolerance_for(rules, entry("lm"), entry("head")).ignore


def test_only_limits_replace_the_default_judgement():
    assert not merged("all:equal_nan").is_explicit
    assert merged("all:atol=0").is_explicit
    assert merged("all:atol=0").is_elementwise
    assert not merged("all:rel_l2=1").is_elementwise


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("layers.1", "layers.1:output", True),
        ("layers.1", "layers.1.mlp:output", True),
        ("layers.1", "layers.10:output", False),
        ("*.mlp", "layers.1.mlp.up:input", True),
        ("*:input", "fc:output", False),
        ("layers.[01]", "layers.1.mlp:output", True),
        ("layers[0]", "layers[0].mlp:output", True),
        ("params/fc", "params/fc/kernel", True),
        ("fc", "FC:output", False),
    ],
)
def test_a_pattern_matches_a_name_its_module_or_one_around_it(pattern, name, matches):
    assert name_matches(entry(name), pattern) is matches


def test_the_command_line_wins_over_the_file_at_equal_precision(load):
    text = '[tolerances.logits]\natol = 1\nrtol = 1\n"y*" = {atol = 3}'
    rules = load(text, "logits:atol=2").tolerances
    assert tolerance_for(rules, entry("x")) == Tolerance(atol=2, rtol=1)
    assert tolerance_for(rules, entry("y")) == Tolerance(atol=3, rtol=1)

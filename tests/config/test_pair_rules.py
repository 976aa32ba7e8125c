import pytest

from tracediff.config.pair_rules import PairRule
from tracediff.errors import TracediffError
from tracediff.measure.layouts import Permute, Reshape, Slice


@pytest.mark.parametrize(
    ("reference", "candidate", "name", "expected"),
    [
        ("a.b", "c", "a.b", "c"),
        ("a.b", "c", "aXb", None),
        ("a", "c", "a.b", None),
        ("h.*.attn.*", "blocks/*/mha/*", "h.3.attn.q.weight", "blocks/3/mha/q.weight"),
        ("h[{n}]", "layers.{n}", "h[07]", "layers.07"),
        ("h.{n}", "layers.{n}", "h.x", None),
        ("h.{n}.*", "seq.{2*n+1}.*", "h.4.bias", "seq.9.bias"),
        ("h.{N}", "seq.{ 2 * N - 1 }", "h.4", "seq.7"),
        ("{i}.{j}.{i}", "{j}_{i}", "1.2.1", "2_1"),
        ("{i}.{j}.{i}", "{j}_{i}", "1.2.3", None),
        ("*", "net.*", "{n}*\n", "net.{n}*\n"),
    ],
)
def test_names_are_translated(reference, candidate, name, expected):
    said = PairRule.of({"reference": reference, "candidate": candidate}).counterpart(name)
    assert (said and said.name) == expected


def test_layouts_keep_their_order_and_may_use_numbers_from_the_name(load):
    config = load("""
        [[pair]]
        reference = "expert.{n}"
        candidate = "experts"
        reference_layout = {Permute = [1, "0"]}
        candidate_layout = [{slice = [0, "{n}", "{n+1}"]}, {reshape = [8, -1]}]
    """)
    said = config.pairs[0].counterpart("expert.2")
    assert said.reference_layout == (Permute((1, 0)),)
    assert said.candidate_layout == (Slice(0, 2, 3), Reshape((8, -1)))
    assert (said.gives_layout, said.slices_reference) == (True, False)


def test_an_empty_layout_is_a_layout_and_the_name_defaults_to_the_same(load):
    [rule] = load('[pair]\nreference = "fc.*"\ncandidate_layout = []').pairs
    assert (rule.counterpart("fc.weight").name, rule.gives_layout) == ("fc.weight", True)
    assert not PairRule.of({"reference": "fc"}).gives_layout


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"reference": 3}, "must be text in quotes"),
        ({"reference": ""}, "is empty"),
        ({"candidat": "b"}, "Did you mean 'candidate'"),
        ({"candidate": "b.*.*"}, "placeholder that `reference` does not have"),
        ({"candidate": "b.{m}"}, "placeholder that `reference` does not have"),
        ({"candidate": "b.{n*2}"}, r"cannot read the braces .* \{2\*n\+1\}"),
        ({"reference": "a.{n+1}"}, "arithmetic belongs on the candidate's side"),
        ({"candidate_layout": [1, 0]}, r"Write \{permute"),
        ({"candidate_layout": {"permut": [1, 0]}}, "Did you mean 'permute'"),
        ({"candidate_layout": {"permute": [1.0, 0]}}, "cannot read permute"),
        ({"candidate_layout": {"slice": [0, 1]}}, "cannot read slice"),
        ({"candidate_layout": {"reshape": ["many"]}}, "text where a number belongs"),
        ({"reference_layout": {"reshape": ["*"]}}, "text where a number belongs"),
    ],
)
def test_bad_rules_are_refused_when_read(given, message):
    with pytest.raises(TracediffError, match=message):
        PairRule.of({"reference": "a.{n}.*"} | given)


def test_a_rule_needs_a_reference():
    with pytest.raises(TracediffError, match="needs `reference`"):
        PairRule.of({"candidate": "b"})

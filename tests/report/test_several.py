import json

import numpy as np
import pytest

import tracediff
from tests.report.dumps import VALUES, compare, dump
from tests.toys import after, net, run
from tracediff import pipeline


def scaled(folder, factors):
    return [dump(folder, f"t{n}", y=VALUES * np.float32(x)) for n, x in enumerate(factors)]


def matrix(report):
    return [pair["verdict"] for pair in report.to_dict()["matrix"]]


@pytest.mark.parametrize(
    ("factors", "verdict", "odd"),
    [
        ((1, 1, 1), "pass", None),
        ((1, 1, 2, 1), "fail", 2),
        ((2, 1, 1, 1), "fail", 0),
        ((2, 1, 1), "fail", 0),
        ((1, 1, 2, 2), "fail", None),
        ((1, 2, 3), "fail", None),
        ((1, 2), "fail", None),
    ],
)
def test_the_odd_one_out_is_the_only_trace_in_every_dispute(tmp_path, factors, verdict, odd):
    paths = scaled(tmp_path, factors)
    report = tracediff.compare(*paths)
    assert (report.verdict, report.odd_one_out) == (verdict, None if odd is None else paths[odd])
    assert [each.passed for each in report.comparisons] == [x == factors[0] for x in factors[1:]]


def test_one_dispute_blames_neither_side(tmp_path):
    report = tracediff.compare(*scaled(tmp_path, (1, 1.06, 1.12)), tol="all:rel_l2=0.1")
    assert (matrix(report), report.odd_one_out) == (["pass", "fail", "pass"], None)


def test_candidates_on_either_side_of_the_reference_pass(tmp_path):
    report = tracediff.compare(*scaled(tmp_path, (1, 1.08, 0.92)), tol="all:rel_l2=0.1")
    assert (matrix(report), report.passed) == (["pass", "pass", "fail"], True)


def test_the_command_prints_the_matrix_and_writes_json(tmp_path):
    paths = scaled(tmp_path, (2, 1, 1))
    result = compare(*paths, "--json", tmp_path / "r.json")
    assert result.exit_code == 1
    assert result.output.startswith(f"FAIL  the odd one out is the reference, {paths[0]}")
    assert ["2", paths[1], "fail", "-", "pass"] in map(str.split, result.output.splitlines())
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["schema"], report["verdict"], report["odd_one_out"]) == (1, "fail", paths[0])
    assert report["comparisons"] == [tracediff.compare(paths[0], p).to_dict() for p in paths[1:]]


def test_models_are_compared_like_dumps(tmp_path):
    broken = net()
    after(broken.blocks[1].down, lambda y: 2 * y)
    models = net(), net().bfloat16(), broken, net().half()
    paths = [run(tmp_path / str(n), model) for n, model in enumerate(models)]
    with pytest.raises(AssertionError, match=r"first divergence in blocks\.1\.down") as raised:
        tracediff.assert_close(*paths)
    assert f"the odd one out is {paths[2]}" in str(raised.value)
    tracediff.assert_close(paths[0], paths[1], paths[3], baseline=paths[1])


RULES = """
[[pair]]
reference = "w"
candidate = "turned"
candidate_layout = [{permute = [1, 0]}]
[[pair]]
reference = "w"
candidate = "renamed"
[[pair]]
reference = "w"
candidate = "top"
reference_layout = [{slice = [0, 0, 6]}]
[[pair]]
reference = "w"
candidate = "bottom"
reference_layout = [{slice = [0, 6, 12]}]
"""
NAMINGS = {
    "same": lambda w: {"w": w},
    "renamed": lambda w: {"renamed": w},
    "transposed": lambda w: {"turned": w.T},
    "split": lambda w: {"top": w[:6], "bottom": w[6:]},
}


@pytest.mark.parametrize("first", NAMINGS)
@pytest.mark.parametrize("second", NAMINGS)
def test_pair_rules_are_carried_over_to_two_candidates(tmp_path, first, second):
    (config := tmp_path / "map.toml").write_text(RULES)
    reference = dump(tmp_path, "a", w=2 * VALUES)
    one = dump(tmp_path, "b", **NAMINGS[first](VALUES))
    for factor, odd in ((1, reference), (3, None)):
        other = dump(tmp_path, f"c{factor}", **NAMINGS[second](factor * VALUES))
        assert tracediff.compare(reference, one, other, config=config).odd_one_out == odd


def test_a_tolerance_for_the_references_name_holds_between_candidates(tmp_path):
    (config := tmp_path / "map.toml").write_text(RULES)
    reference = dump(tmp_path, "a", w=2 * VALUES)
    others = (dump(tmp_path, str(x), renamed=x * VALUES) for x in (1.0, 1.01))
    report = tracediff.compare(reference, *others, config=config, tol="all:w:rel_l2=0.1")
    assert report.odd_one_out == reference


@pytest.mark.parametrize("order", [1, -1])
def test_a_candidate_is_odd_for_what_it_lacks_and_not_for_what_it_adds(tmp_path, order):
    reference = dump(tmp_path, "a", x=VALUES, y=VALUES)
    lacking, adding = dump(tmp_path, "b", x=VALUES), dump(tmp_path, "c", x=VALUES, y=VALUES, z=1)
    plain = dump(tmp_path, "d", x=VALUES, y=VALUES)
    assert tracediff.compare(reference, *[lacking, adding, plain][::order]).odd_one_out == lacking


def test_each_trace_is_opened_once_and_by_the_name_given(tmp_path, monkeypatch):
    reference, candidate = dump(tmp_path, "a", y=VALUES), dump(tmp_path, "b", y=VALUES)
    baseline = dump(tmp_path, "c", y=VALUES.astype(np.float16)).replace("/c.npz", "//c.npz")
    opened = []
    monkeypatch.setattr(pipeline, "open_trace", lambda p: opened.append(p) or tracediff.open(p))
    assert compare(reference, candidate, baseline, "--baseline", baseline).exit_code == 0
    assert opened == [reference, candidate, baseline]


def test_a_candidate_is_needed(tmp_path):
    with pytest.raises(tracediff.TracediffError, match="Give a candidate"):
        tracediff.compare(dump(tmp_path, "a", y=VALUES))

"""Verdicts on single pairs of tensors, with and without a tolerance."""

import ml_dtypes
import numpy as np
import pytest

import tracediff
from tests.toys import logged, statuses

VALUES = np.random.default_rng(0).standard_normal((8, 64)).astype(np.float32)
NAN, INF = float("nan"), float("inf")


@pytest.fixture
def compare(tmp_path):
    def compare(reference, candidate, *tol):
        sides = {"reference": reference, "candidate": candidate}
        paths = (logged(tmp_path / side, x=np.asarray(x)) for side, x in sides.items())
        return tracediff.compare(*paths, tol=[f"activations:{text}" for text in tol])

    return compare


def changed(index, value):
    values = VALUES.copy()
    values[index] = value
    return values


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_rounding_to_another_type_passes(compare, dtype):
    assert compare(VALUES, (VALUES * np.float32(1 + 2e-7)).astype(dtype)).passed


@pytest.mark.parametrize(
    "candidate",
    [
        pytest.param(VALUES * np.float32(1.001), id="scaled"),
        pytest.param(changed((3, 7), VALUES[3, 7] + 0.01), id="one element"),
        pytest.param(VALUES[::-1], id="permuted"),
        pytest.param((VALUES * 1.06).astype(ml_dtypes.bfloat16), id="scaled in bfloat16"),
        pytest.param(np.zeros_like(VALUES), id="zeros"),
        pytest.param(VALUES[:1], id="only broadcasts"),
        pytest.param(VALUES[:-1], id="shorter"),
        pytest.param(VALUES.reshape(64, 8), id="reshaped"),
        pytest.param(changed((0, 0), NAN), id="NaN"),
        pytest.param(changed((0, 0), INF), id="infinity"),
    ],
)
def test_a_difference_fails(compare, candidate):
    report = compare(VALUES, candidate)
    assert (report.verdict, report.first_divergence.reference) == ("fail", "x")


@pytest.mark.parametrize("size", [1e-300, 1e-30, 1e30, 1e300])
def test_an_error_shows_at_any_magnitude(compare, size):
    values = VALUES.astype(np.float64) * size
    assert compare(values, values * 1.001).verdict == "fail"


def test_one_huge_row_does_not_hide_the_others(compare):
    reference = changed(0, 1e6)
    assert (
        compare(reference, np.concatenate([reference[:1], 1.01 * reference[1:]])).verdict == "fail"
    )


@pytest.mark.parametrize(
    ("tol", "passes"), [((), False), (("atol=9",), False), (("equal_nan",), True)]
)
def test_a_nan_on_both_sides_needs_equal_nan(compare, tol, passes):
    assert compare([1.0, NAN], [1.0, NAN], *tol).passed is passes


def test_equal_infinities_agree(compare):
    assert compare([1.0, -INF, INF], [1.0, -INF, INF]).passed


@pytest.mark.parametrize("tol", [(), ("atol=1000,rtol=1",), ("rel_l2=1",)])
def test_integers_compare_exactly(compare, tol):
    report = compare([140499600015872], [140499600015360], *tol)
    assert report.verdict == "fail"
    assert report.to_dict()["tensors"][0]["max_abs"] == 512


@pytest.mark.parametrize(("share", "passes"), [(0.01, True), (0.009, False)])
def test_mismatch_fraction_applies_to_integers(compare, share, passes):
    reference = np.arange(100)
    assert (
        compare(reference, np.minimum(reference, 98), f"mismatch_fraction={share}").passed is passes
    )


@pytest.mark.parametrize(
    ("tolerance", "passes"),
    [
        ("atol=0.11", True),
        ("atol=0.09", False),
        ("rtol=0.11", True),
        ("rtol=0.09", False),
        ("atol=0.05,rtol=0.06", True),
        ("rel_l2=0.05", True),
        ("rel_l2=0.04", False),
        ("max_abs=0.11", True),
        ("max_abs=0.11,rel_l2=0.04", False),
        ("atol=0.01,mismatch_fraction=0.5", True),
        ("atol=0.01,mismatch_fraction=0.4", False),
        ("argmax=true", True),
        ("exact=true", False),
    ],
)
def test_a_given_tolerance_decides(compare, tolerance, passes):
    assert compare([1.0, 2.0], [1.1, 2.0], tolerance).passed is passes


def test_a_tolerance_tighter_than_rounding_wins_too(compare):
    assert compare(VALUES, np.nextafter(VALUES, 9), "atol=1e-9").verdict == "fail"


def test_rtol_alone_allows_nothing_at_zero(compare):
    assert compare([0.0, 1.0], [1e-3, 1.0], "rtol=0.5").verdict == "fail"


def test_argmax_fails_on_another_winner(compare):
    assert compare([[1.0, 1.01]], [[1.01, 1.0]], "argmax=true,atol=1").verdict == "fail"


@pytest.mark.parametrize(
    ("reference", "candidate", "passes"),
    [
        (np.float32([1]), np.float32([1]), True),
        (np.float32([0.0]), np.float32([-0.0]), False),
        (np.float32([1]), np.float16([1]), False),
        (np.int64([1]), np.int32([1]), True),
    ],
)
def test_exact_means_the_same_bits(compare, reference, candidate, passes):
    assert compare(reference, candidate, "exact").passed is passes


def test_fp8_takes_a_tolerance(compare):
    sides = (np.array([x], ml_dtypes.float8_e4m3fn) for x in (1.0, 1.125))
    assert compare(*sides, "atol=0.5").passed


def test_a_pattern_overrides_its_stage(tmp_path):
    reference = logged(tmp_path / "a", router=VALUES, hidden=VALUES)
    candidate = logged(tmp_path / "b", router=VALUES + 0.1, hidden=VALUES + 0.1)
    tolerances = ["activations:atol=1e-3", "activations:rout*:atol=0.2", "*nothing*:atol=1"]
    report = tracediff.compare(reference, candidate, tol=tolerances)
    assert statuses(report) == {"router": "pass", "hidden": "fail"}
    assert "the tolerance for all:*nothing* matches no tensor" in str(report)


@pytest.mark.parametrize("fill", [-1e9, -1e4, -INF, np.finfo(np.float32).min])
@pytest.mark.parametrize(("factor", "passes"), [(1, True), (2, False)])
def test_a_fill_neither_hides_the_scores_nor_has_to_match(compare, fill, factor, passes):
    causal = np.tri(*VALUES.shape, dtype=bool)
    reference = np.where(causal, VALUES, np.float32(-1e9))
    assert compare(reference, np.where(causal, factor * VALUES, np.float32(fill))).passed is passes


def test_a_fill_in_the_wrong_place_fails(compare):
    assert compare(changed((0, 1), -1e9), changed((0, 2), -1e9)).verdict == "fail"


def test_an_overflow_is_no_fill(compare):
    assert compare(changed((0, 1), -7.7e4), changed((0, 1), -INF)).verdict == "fail"


def test_one_huge_channel_does_not_hide_the_others(compare):
    reference, candidate = VALUES.copy(), VALUES * np.float32(1.05)
    reference[:, 3] = candidate[:, 3] = 1e5
    assert compare(reference, candidate).verdict == "fail"


def test_float32_results_that_were_saved_as_float64_pass(compare):
    assert compare(*(x.astype(np.float64) for x in (VALUES, VALUES * np.float32(1 + 2e-6)))).passed

"""Tensors with only a name, each of which one of the judge's numbers is there for."""

import ml_dtypes
import numpy as np
import pytest

from tests.judge.controls.pairs import NOISE, VALUES, of_dumps, randn

pytestmark = pytest.mark.slow


def in_float32(**tensors):
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def test_a_float64_port_may_keep_a_float32_constant(tmp_path):
    factor = 1 / np.sqrt(2)
    exact, rounded = VALUES * factor, VALUES * float(np.float32(factor))
    assert of_dumps(tmp_path, {"x": exact}, {"x": rounded}) == "pass"


@pytest.mark.parametrize(("count", "verdict"), [(29, "pass"), (30, "fail")])
def test_a_share_of_a_count_is_not_rounded_down(tmp_path, count, verdict):
    tokens = np.arange(100)
    tol = "all:mismatch_fraction=0.29"
    assert of_dumps(tmp_path, {"x": tokens}, {"x": tokens + (tokens < count)}, tol=tol) == verdict


def test_two_numbers_in_bfloat16_have_no_norm_to_check(tmp_path):
    reference = np.array([1.0, 2.0], np.float32)
    candidate = (1.05 * reference).astype(ml_dtypes.bfloat16)
    assert of_dumps(tmp_path, {"x": reference}, {"x": candidate}) == "pass"


@pytest.mark.parametrize(
    ("dtype", "error", "verdict"),
    [(np.float32, 1e-4, "pass"), (np.float32, 1e-3, "fail"), (ml_dtypes.bfloat16, 0.2, "pass")],
)
def test_a_logged_gradient_is_allowed_more_than_its_forward_pass(tmp_path, dtype, error, verdict):
    sides = ({"w": values.astype(dtype)} for values in (VALUES, VALUES + error * NOISE))
    assert of_dumps(tmp_path, *sides, "gradients") == verdict


def test_a_logged_gradient_in_eight_bits_may_not_be_half_lost(tmp_path):
    sides = ({"w": x.astype(ml_dtypes.float8_e5m2)} for x in (VALUES, VALUES / 2))
    assert of_dumps(tmp_path, *sides, "gradients") == "fail"


@pytest.mark.parametrize(
    ("dtype", "size", "verdict"), [(np.float32, 1e-7, "pass"), (ml_dtypes.bfloat16, 5e-3, "fail")]
)
def test_a_logged_gradient_may_be_noise_only_if_it_is_tiny(tmp_path, dtype, size, verdict):
    sides = (
        {"key.weight": VALUES.astype(dtype), "key.bias": (size * noise).astype(dtype)}
        for noise in NOISE[:2]
    )
    assert of_dumps(tmp_path, *sides, "gradients") == verdict


def test_huge_channels_may_spill_their_rounding_into_the_others(tmp_path):
    reference = VALUES * np.where(np.arange(64) == 0, 1e3, 1)
    assert (
        of_dumps(tmp_path, in_float32(x=reference), in_float32(x=reference + 1e-4 * NOISE))
        == "pass"
    )


def test_small_channels_among_many_large_ones_are_not_judged_alone(tmp_path):
    reference = VALUES * np.where(np.arange(64) < 24, 1e3, 1)
    assert (
        of_dumps(tmp_path, in_float32(x=reference), in_float32(x=reference + 1e-3 * NOISE))
        == "pass"
    )


def test_a_product_may_round_its_operands_and_its_result_to_eight_bits(tmp_path):
    narrow = ml_dtypes.float8_e5m2
    a, b = randn(2, 64, 64).numpy()
    product = a.astype(narrow).astype(np.float32) @ b.astype(narrow).astype(np.float32)
    assert of_dumps(tmp_path, {"y": a @ b}, {"y": product.astype(narrow)}) == "pass"


def test_small_rows_may_underflow_in_float16(tmp_path):
    x = (1e-6 * randn(64, 32) * (randn(64, 1, seed=1) / 2).exp()).numpy()
    assert of_dumps(tmp_path, {"x": x}, {"x": x.astype(np.float16)}) == "pass"

"""The numbers that are read from text."""

import numpy as np
import pytest

from tracediff.capture.results.text import series_in, words_in


@pytest.mark.parametrize(
    ("text", "values", "resolution"),
    [
        ("loss 0.25\nloss 0.125", [0.25, 0.125], 1e-3),
        ("accuracy: 53.1%", [0.531], 1e-3),
        (
            "tensor([[1.0000e-02, 2.5000e+00],\n        [3.0000e+00, -4.0000e+00]])",
            [0.01, 2.5, 3, -4],
            1e-6,
        ),
        ("[ 1  2 -3]", [1, 2, -3], 0),
        ("[True, False]", [1, 0], 0),
        ("float32 v2 x=7.", [7], 1),
    ],
)
def test_a_series_has_its_values_and_their_last_digit(text, values, resolution):
    [series] = series_in(text)
    np.testing.assert_allclose(series.values, values)
    assert series.resolution == pytest.approx(resolution)


def test_lines_with_other_words_are_other_series():
    found = [series.values.tolist() for series in series_in("step 1 loss 4\nval 9\nstep 2 loss 3")]
    assert found == [[1, 2], [4, 3], [9]]


def test_words_do_not_depend_on_the_numbers_between_them():
    first, second, third = words_in(["cat 0.9", "cat 0.25", "dog 0.9"])
    assert first == second != third

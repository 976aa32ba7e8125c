import numpy as np
import pytest

from tests.measure.views import view
from tracediff.measure.layouts import Permute, Reshape, Slice, shape_after


def test_steps_apply_in_order():
    array = np.arange(24).reshape(2, 12)
    seen = view(array).then(
        Reshape((2, 3, -1)), Permute((2, 0, 1)), Slice(-1, 1, 3), Reshape((-1,))
    )
    assert seen.shape == (16,)
    assert (
        seen.read().tolist() == array.reshape(2, 3, 4).transpose(2, 0, 1)[..., 1:].ravel().tolist()
    )


def test_an_empty_tensor_can_be_reshaped():
    seen = view(np.zeros((0, 3))).then(Reshape((-1, 0)), Permute((1, 0)))
    assert seen.read().shape == seen.shape


@pytest.mark.parametrize(
    "step",
    [
        *(Permute(axes) for axes in [(0,), (0, 0), (1, 2)]),
        *(Reshape(shape) for shape in [(5,), (-1, 4), (-1, -1), (-2, -3), (0, -1)]),
        *(Slice(*numbers) for numbers in [(2, 0, 1), (-3, 0, 1), (1, 0, 4), (1, 2, 2), (0, -1, 1)]),
    ],
    ids=str,
)
def test_a_step_that_does_not_fit_says_so(step):
    with pytest.raises(ValueError, match=r"does not fit the shape \(2, 3\)"):
        shape_after((step,), (2, 3))

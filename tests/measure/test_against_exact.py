import math
from fractions import Fraction
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.measure.views import exact_measurement, numbers, root, view
from tracediff.measure import engine, rows
from tracediff.measure.blocks import flat_range
from tracediff.measure.engine import measure, same_argmax
from tracediff.measure.layouts import Permute, Reshape, Slice

pytestmark = pytest.mark.slow

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
FLOATS += ["float8_e8m0fnu", "float4_e2m1fn"]
INTEGERS = ["bool", "int4", "uint4", "int8", "uint8", "int32", "uint32", "int64", "uint64"]
types = st.sampled_from(FLOATS + INTEGERS).map(lambda name: getattr(ml_dtypes, name, name))
shapes = st.lists(st.integers(1, 7), max_size=3) | st.sampled_from([[0], [2, 0], [3, 41], [70]])
generators = st.integers(0, 2**32).map(np.random.default_rng)
blocks = st.sampled_from([1, 5, 16, 40, 1000])


def random_values(random, shape, dtype):
    """Ordinary values, or any bits at all, which give the extremes, NaNs and infinities."""
    dtype = np.dtype(dtype)
    if random.random() < 0.4 or dtype.name == "bool":
        return np.array(random.integers(0, 60, shape) / 8).astype(dtype)
    top = 16 if dtype.name in ("int4", "uint4", "float4_e2m1fn") else 256
    size = math.prod(shape) * dtype.itemsize
    values = random.integers(top, size=size, dtype=np.uint8).view(dtype).reshape(shape)
    if dtype.name == "float64":  # Beyond this a difference can overflow, which has its own test.
        values[np.abs(values) > 1e307] = np.inf
    if dtype.name in FLOATS[:4]:
        values[random.random(shape) < 0.1] = random.choice([np.inf, -np.inf, np.nan, -0.0])
    return values


@st.composite
def pairs(draw):
    """Two arrays of one shape, which may be equal in part or whole, and a mask for them."""
    random, shape, first = draw(generators), draw(shapes), draw(types)
    second = draw(st.just(first) | types)
    with np.errstate(all="ignore"):
        a, b = random_values(random, shape, first), random_values(random, shape, second)
        copied = random.random(shape) < draw(st.sampled_from([0, 0.5, 0.97, 1]))
        b[copied] = (a if a.dtype == b.dtype else a.astype(float).astype(b.dtype))[copied]
    mask_shape = [size if random.random() < 0.7 else 1 for size in shape]
    return a, b, np.array(random.random(mask_shape) < 0.7) if draw(st.booleans()) else None


@st.composite
def views_of(draw, array):
    """The array, stored as it is, transposed, flat, or as a part of a longer one."""
    way = draw(st.sampled_from(["plain", "permute", "reshape", "slice"]))
    if way == "plain" or not (array.ndim and array.size):
        return view(array)
    if way == "reshape":
        return view(array.ravel()).then(Reshape(array.shape))
    if way == "slice":
        longer = np.concatenate([array[..., :1], array, array], axis=-1)
        return view(longer).then(Slice(-1, 1, 1 + array.shape[-1]))
    axes = draw(st.permutations(range(array.ndim)))
    return view(array.transpose(axes).copy()).then(Permute(tuple(np.argsort(axes).tolist())))


@pytest.mark.usefixtures("each_engine")
@settings(seeded, max_examples=600)
@given(pairs(), blocks, st.data())
def test_every_number_matches_exact_arithmetic(pair, block, data):
    a, b, keep = pair
    with np.errstate(all="ignore"):
        expected = exact_measurement(a, b, True if keep is None else keep)
    with patch.object(engine, "BLOCK", block):
        found = measure(data.draw(views_of(a)), data.draw(views_of(b)), keep)

    assert {key: getattr(found, key) for key in expected.counts} == expected.counts
    sizes = {key: float(getattr(found, key)) for key in expected.sizes}
    assert sizes == pytest.approx(expected.sizes, rel=1e-12, abs=1e-320)
    assert found.cosine == pytest.approx(expected.cosine, abs=1e-12)

    largest = max(expected.errors.values(), default=0)
    if a.dtype.name in INTEGERS and b.dtype.name in INTEGERS:
        assert found.max_abs == largest
    worst = None if found.worst_index is None else np.ravel_multi_index(found.worst_index, a.shape)
    if expected.unequal_non_finite or not largest:
        assert worst == next(iter(expected.unequal_non_finite), None)
    else:
        assert float(expected.errors[worst] / largest) == pytest.approx(1, rel=1e-15)

    length = rows.row_length(a.shape)
    squares = [Fraction(0)] * math.ceil(a.size / length)
    for place, error in expected.errors.items():
        squares[place // length] += error**2 / a.size
    assert found.rows.errors.tolist() == pytest.approx([*map(root, squares)], rel=1e-12, abs=1e-320)


@seeded
@given(generators, shapes, blocks, st.sampled_from(["complex64", "complex128", "float32", "int64"]))
def test_complex_numbers_match_whole_array_arithmetic(random, shape, block, other):
    a = np.array(random.normal(size=shape) + 1j * random.normal(size=shape), np.complex64)
    b = np.array(a * 3 if "complex" in other else a.real * 3).astype(other)
    with patch.object(engine, "BLOCK", block):
        found = measure(view(a), view(b))
    a, b = a.astype(complex).ravel(), b.astype(complex).ravel()
    norm_a, norm_b = np.linalg.norm(a), np.linalg.norm(b)
    assert found.max_abs == pytest.approx(np.abs(a - b).max(initial=0))
    assert found.rel_l2 == pytest.approx(np.linalg.norm(a - b) / norm_a if a.size else 0)
    assert found.cosine == pytest.approx(np.vdot(a, b).real / (norm_a * norm_b) if norm_b else None)


@seeded
@given(pairs(), blocks, st.data())
def test_argmax_matches_a_plain_search_of_the_real_places(pair, block, data):
    a, b, keep = pair
    kept = np.broadcast_to(True if keep is None else keep, a.shape).ravel()
    length = max(a.shape[-1] if a.shape else 1, 1)

    def winner(values, places):  # As in NumPy, the first NaN wins.
        nans = [place for place in places if values[place] != values[place]]
        return nans[0] if nans else max(places, key=values.__getitem__)

    real = [[p for p in range(n, n + length) if kept[p]] for n in range(0, a.size, length)]
    with np.errstate(all="ignore"):
        same = [winner(numbers(a), row) == winner(numbers(b), row) for row in real if row]
    with patch.object(engine, "BLOCK", block):
        found = same_argmax(data.draw(views_of(a)), data.draw(views_of(b)), keep)
    assert found == (sum(same), len(same))


@seeded
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_any_range_of_a_strided_array_is_read_in_order(shape, data):
    array = np.arange(math.prod(shape)).reshape(shape)[..., ::-1]
    array = array.transpose(data.draw(st.permutations(range(len(shape)))))
    start = data.draw(st.integers(0, array.size - 1))
    stop = data.draw(st.integers(start + 1, array.size))
    assert flat_range(array, start, stop).tolist() == array.ravel()[start:stop].tolist()

from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tracediff
from tests.golden.commands import archived, run
from tests.trace.building import assert_same_bits, write_trace

pytestmark = pytest.mark.slow

DTYPES = [np.int8, np.uint64, np.float16, np.float32, np.float64, np.complex64]
DTYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@st.composite
def any_bits(draw):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
    size = dtype.itemsize * int(np.prod(shape))
    return np.frombuffer(draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.dictionaries(st.text(), any_bits(), min_size=1, max_size=6))
def test_any_names_and_bits_survive_a_folder_and_its_archive(tensors):
    with TemporaryDirectory() as scratch:
        folder = write_trace(Path(scratch, "t"), tensors)
        for path in (folder, archived(folder, Path(scratch, "t.zip"), "--anonymous")):
            run("verify", path)
            trace = tracediff.open(path)
            assert [entry.name for entry in trace] == list(tensors)
            for entry in trace:
                assert_same_bits(entry.read(), tensors[entry.name])

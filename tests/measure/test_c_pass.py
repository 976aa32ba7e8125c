import os
import subprocess
import sys
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.measure.agreement import TYPES, assert_alike, check_agreement
from tests.measure.building import ROOT, build, built
from tests.measure.views import view
from tracediff.measure import engine, native
from tracediff.measure.engine import measure

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "types", [*product(TYPES, TYPES)], ids=lambda t: "-".join(x.__name__ for x in t)
)
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_it_agrees_with_numpy(kernel, types, seed):
    check_agreement(kernel, types, seed)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("bits", [128, 256, 512])
def test_every_half_precision_value_is_read_exactly(kernel, dtype, bits):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        sides = view(values), view(values.astype(np.float64))
    with patch.multiple(native, kernel=kernel, vector_bits=bits):
        found = measure(*sides)
    with patch.object(native, "kernel", None):
        assert_alike(found, measure(*sides))
    assert (found.outside, found.max_abs) == (0, 0)


@pytest.mark.parametrize("dtype", TYPES)
def test_ordinary_values_zeros_and_masks_never_fall_back_to_numpy(kernel, dtype):
    scores = np.where(np.tri(64, dtype=bool), np.arange(64.0), -np.inf).astype(dtype)
    with patch.object(native, "kernel", kernel), patch.object(engine, "NumpyPass", None):
        found = measure(view(scores), view(scores + scores))
    assert (found.max_abs, found.reference_infinities) == (63, 63 * 32)


@pytest.mark.parametrize(
    "wrong",
    [
        {"a": bytes(12)},
        {"type_b": 4},
        {"keep": bytes(3)},
        {"bounds": np.array([0, 5, 4])},
        {"bounds": np.array([-4, 0, 4])},
        {"sums": np.zeros(5)},
    ],
    ids=str,
)
def test_buffers_that_do_not_fit_are_refused(kernel, wrong):
    right = {"a": bytes(16), "type_a": 1, "b": bytes(8), "type_b": 2, "keep": None}
    right |= {"bounds": np.array([0, 2, 4]), "sums": np.zeros(10)}
    assert kernel.measure(*right.values(), 0, 0, 512)[0] == 0
    with pytest.raises(ValueError, match="do not fit"):
        kernel.measure(*(right | wrong).values(), 0, 0, 512)


def test_it_runs_clean_under_the_sanitizers(tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -fno-inline"
    file = built(tmp_path, flags)
    environment = {"ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    # Python itself is built without the sanitizer, whose library has to be loaded first.
    if sys.platform == "darwin":
        variable, library = "DYLD_INSERT_LIBRARIES", "libclang_rt.asan_osx_dynamic.dylib"
    else:
        variable, library = "LD_PRELOAD", "libasan.so"
    ask = ["cc", f"-print-file-name={library}"]
    environment[variable] = subprocess.check_output(ask, text=True).strip()
    command = [sys.executable, "-m", "tests.measure.agreement", file]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert (run.stdout, run.stderr) == ("agreed\n", "")
    assert b"__asan_report" in file.read_bytes()


def test_without_a_compiler_the_build_still_succeeds(tmp_path):
    files, _ = build(tmp_path, CC=str(tmp_path / "missing"))
    assert files == []


def test_a_build_of_older_source_is_not_used(kernel):
    for module, expected in [(kernel, kernel), (SimpleNamespace(INTERFACE=0), None), (None, None)]:
        with patch.dict(sys.modules, {"tracediff.measure._kernel": module}):
            assert native._load() is expected


def test_the_engine_is_named_without_importing_numpy():
    code = (
        "import sys; sys.modules['tracediff.measure._kernel'] = None\n"
        "from tracediff.measure.native import engine_in_use\n"
        "print('numpy' in sys.modules, engine_in_use())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.startswith("False NumPy engine")

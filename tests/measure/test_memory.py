import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tracediff
from tests.trace.building import write_trace
from tracediff.measure.engine import measure, same_argmax
from tracediff.measure.executor import Threads, executing_on
from tracediff.measure.layouts import Permute, Reshape
from tracediff.measure.view import View

SIDE = 3072


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A symmetric 38 MB matrix in each kind of file that is mapped, and the same in bfloat16."""
    folder = tmp_path_factory.mktemp("large")
    line = np.linspace(1, 2, SIDE, dtype=np.float32)
    matrix = np.outer(line, line)
    np.save(folder / "x.npy", matrix)
    np.savez(folder / "x.npz", x=matrix)
    write_trace(folder / "trace", {"x": matrix, "rounded": matrix.astype(ml_dtypes.bfloat16)})
    return folder


@pytest.mark.parametrize(
    ("file", "layout", "keep", "megabytes"),
    [
        ("trace", (), None, 4),
        ("trace", (Permute((1, 0)), Reshape((SIDE, -1))), None, 20),
        ("x.npy", (), np.arange(SIDE) % 3 > 0, 8),
        ("x.npz", (), None, 4),
    ],
)
@pytest.mark.usefixtures("each_engine")
def test_memory_does_not_grow_with_the_tensor(large, file, layout, keep, megabytes):
    reference = View(tracediff.open(large / file).entries[0], layout)
    candidate = View(tracediff.open(large / "trace").entries[1])
    tracemalloc.start()
    try:
        reference.entry.data.verify()
        with executing_on(Threads(1)):
            found = measure(reference, candidate, keep)
        _, rows = same_argmax(reference, candidate, keep)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < megabytes << 20
    assert (found.elements + found.masked, rows) == (SIDE**2, SIDE)
    assert 1e-3 < found.rel_l2 < 3e-3

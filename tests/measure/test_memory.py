import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import tracediff
from tests.trace.building import write_trace
from tracediff.measure.engine import measure, same_argmax
from tracediff.measure.executor import Threads, executing_on
from tracediff.measure.gathering import elements_at, in_blocks
from tracediff.measure.layouts import Permute, Reshape, Slice
from tracediff.measure.view import View

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("layout", [(), (Slice(0, 5, 3000), Permute((1, 0)))])
def test_reading_by_parts_gives_the_elements_in_order(large, layout):
    view = View(tracediff.open(large / "trace").entries[0], layout)
    expected = np.array(view.elements()).ravel()
    blocks = [block.copy() for block in in_blocks(view.elements(), 100_003)]
    assert {block.size for block in blocks[:-1]} == {100_003}
    assert np.array_equal(np.concatenate(blocks), expected)
    places = np.random.default_rng(0).integers(view.size, size=101)
    assert np.array_equal(elements_at(view.elements(), places), expected[places])
    assert np.array_equal(view.read(), expected.reshape(view.shape))


@pytest.mark.parametrize(
    ("error", "options", "status"),
    [(2**-22, [], 0), (0.1, [], 1), (0.1, ["--html", "report.html"], 1)],
)
@pytest.mark.parametrize("kind", ["trace", "npy"])
def test_few_tensors_are_mapped_at_once(tmp_path, kind, error, options, status):
    """Each mapping holds its pages and a file descriptor, and macOS allows 256 of those."""
    values = np.random.default_rng(0).standard_normal((300, 64, 256), np.float32)
    for side, scale in (("a", 1), ("b", 1 + error)):
        tensors = {f"layers.{n}.out": x * np.float32(scale) for n, x in enumerate(values)}
        if kind == "trace":
            write_trace(tmp_path / side, tensors)
        else:
            (tmp_path / side).mkdir()
            for name, tensor in tensors.items():
                np.save(tmp_path / side / f"{name}.npy", tensor)
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable]
    command = [*limited, "-m", "tracediff", "compare", "a", "b", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, "")

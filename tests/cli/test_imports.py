"""What starting costs is decided by what gets imported."""

import subprocess
import sys

import numpy as np

from tests.toys import logged

FRAMEWORKS = {"torch", "mlx", "jax"}
PROGRAM = """
import atexit, sys
atexit.register(lambda: print(*sys.modules))
from tracediff.cli import main
main()
"""


def imported_by(*words):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *words], capture_output=True, check=True)
    return set(done.stdout.decode().splitlines()[-1].split())


def test_help_imports_nothing_heavy():
    assert not imported_by("--help") & {"numpy", "zarr", "rich", *FRAMEWORKS}


def test_comparing_float32_imports_neither_zarr_nor_ml_dtypes(tmp_path):
    x = np.ones((4, 16), np.float32)
    traces = logged(tmp_path / "a", x=x), logged(tmp_path / "b", x=x + np.float32(1e-7))
    modules = imported_by("compare", *traces)
    assert "numpy" in modules
    assert not modules & {"zarr", "ml_dtypes", "jinja2", "distributed", "fsspec", *FRAMEWORKS}

"""Where a report must not be written."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from tracediff.errors import TracediffError

STDOUT = Path("-")

_TENSOR_FILES = (".npy", ".npz", ".safetensors", ".safetensors.index.json", ".zip")
_STORE_MARKS = ("zarr.json", ".zgroup", ".zarray")


def check_destinations(paths: Mapping[str, Path], traces: Iterable[str]) -> None:
    """Refuse, before any work is done, a report that would replace a trace or another report."""
    for (one, path), (other, other_path) in combinations(paths.items(), 2):
        if _is_same(path, other_path):
            raise TracediffError(
                f"--{one} and --{other} would both write {path}. Give each its own."
            )
    traces = list(traces)
    for name, path in paths.items():
        if path != STDOUT and (victim := _victim(path, traces)):
            raise TracediffError(
                f"--{name} {path} would write over the trace {victim}. Give the report a path of "
                "its own, outside it."
            )


def _victim(path: Path, traces: Iterable[str]) -> str | None:
    """A report may lie in a folder of loose dumps, but not in a store, where every file counts."""
    real = Path(os.path.realpath(path))
    with suppress(OSError):  # Writing will say what is wrong with such a path.
        if real.name.endswith(_TENSOR_FILES) and real.is_file():
            return str(path)
        for trace in traces:
            is_store = any(Path(trace, mark).is_file() for mark in _STORE_MARKS)
            if any(_is_same(x, Path(trace)) for x in (real, *(real.parents if is_store else ()))):
                return trace
    return None


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)

"""Where a report or a map must not be written."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.report.formats import FORMATS

STDOUT = Path("-")

_TENSOR_FILES = (".npy", ".npz", ".safetensors", ".safetensors.index.json", ".zip")
_STORE_MARKS = ("zarr.json", ".zgroup", ".zarray")
_HEAD = 1 << 16


def check_destinations(paths: Mapping[str, Path], traces: Iterable[str]) -> None:
    """Refuse, before any work is done, a report that would replace anything but an earlier one."""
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
        if not is_replaceable(path, *(form.start for form in FORMATS.values())):
            raise TracediffError(
                f"--{name} {path} exists and is not a report of tracediff's, so it is never "
                "replaced. Choose another path."
            )


def is_replaceable(path: Path, *starts: str) -> bool:
    """Whether nothing is stored at a path, or only a file that begins as one of ours does."""
    head = ""
    with suppress(OSError):  # Writing will say what is wrong with such a path.
        if path != STDOUT and path.is_file():
            if not os.access(path, os.R_OK | os.W_OK):
                return False
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                head = file.read(_HEAD)
    return not head or any(re.match(start, head) for start in starts)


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

"""The formats in which a report is written to a file, and where it must not be written."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.report.as_json import as_json
from tracediff.report.markdown import as_markdown
from tracediff.report.result import Result

STDOUT = Path("-")

_FORMATS: Mapping[str, Callable[[Result], str]] = {
    "json": lambda result: json.dumps(as_json(result), indent=1, allow_nan=False) + "\n",
    "markdown": as_markdown,
}
_TENSOR_FILES = (".npy", ".npz", ".safetensors", ".zip")


def rendered(format_name: str, result: Result) -> str:
    return _FORMATS[format_name](result)


def check_destinations(paths: Mapping[str, Path], traces: Iterable[str]) -> None:
    """Refuse, before any work is done, a report that would replace a trace or another report."""
    for (one, path), (other, other_path) in combinations(paths.items(), 2):
        if _is_same(path, other_path):
            raise TracediffError(
                f"--{one} and --{other} would both write {path}. Give each its own."
            )
    for trace in traces:
        for name, path in paths.items():
            if path != STDOUT and _would_change(path, Path(trace)):
                raise TracediffError(
                    f"--{name} {path} would write over the trace {trace}. Choose a path outside it."
                )
    for name, path in paths.items():
        if path.suffix in _TENSOR_FILES and path.is_file():
            raise TracediffError(
                f"--{name} {path} would replace a file of tensors. Put the report's name after "
                f"--{name}."
            )


def _would_change(path: Path, trace: Path) -> bool:
    real = Path(os.path.realpath(path))
    return any(_is_same(place, trace) for place in (real, *real.parents))


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)

"""A tensor in a file that tracediff did not write."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.errors import TracediffError
from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.stores.store import error_text

ONLY_ARRAY = "array"
"""The name of a file's one tensor, so that two such files pair whatever they are called."""


@dataclass(frozen=True)
class ForeignTensor:
    file: Path
    format: str
    name: str
    dtype: str
    shape: tuple[int, ...]
    load: Callable[[], Array]
    check: Callable[[], None] | None = None
    """Tests the file's own checksum, where it has one that `load` does not test."""
    in_checkpoint: bool = False
    copy_of: str | None = None
    """The tensor that this one repeats: as a tied weight, or in a second format."""
    resolution: float = 0.0
    """Of one that was saved as text."""

    def bits(self) -> Array:
        with reading(self.file, self.name):
            return HostTensor.of(self.load()).bits

    def verify(self) -> None:
        if self.check is not None:
            with reading(self.file, self.name):
                self.check()


@contextmanager
def reading(file: Path, name: str = "") -> Iterator[None]:
    """Report a failure as bad input. Given damaged bytes, the libraries raise almost any error."""
    try:
        yield
    except TracediffError:
        raise
    except Exception as error:
        reason = error_text(error) or "it is cut short"
        raise TracediffError(
            f"cannot read {_place(file, name)}: {reason}. Copy or save it again."
        ) from None


def type_name(dtype: np.dtype[Any], file: Path, name: str) -> str:
    """Refuses what cannot be compared."""
    if dtype.hasobject and dtype.kind != "T":
        raise pickle_error(file, name)
    if dtype.names:
        raise TracediffError(
            f"{_place(file, name)} is a structured array. Save each field as an array of its own."
        )
    if dtype.kind == "V":
        raise lost_type_error(file, name, f"V{dtype.itemsize}")
    try:
        return HostTensor.of(np.empty(0, dtype)).dtype
    except TypeError:
        raise TracediffError(
            f"{_place(file, name)} has the type {dtype}, whose bits differ between machines. "
            "Convert it to float64 or complex128 before saving."
        ) from None


def lost_type_error(file: Path, name: str, saved_as: str) -> TracediffError:
    return TracediffError(
        f"{_place(file, name)} has the type {saved_as}: NumPy saved its bytes and lost their "
        "meaning, as it does for bfloat16 and float8. Save it as safetensors, or convert it with "
        "`.astype(np.float32)` before saving."
    )


def pickle_error(file: Path, name: str = "") -> TracediffError:
    return TracediffError(
        f"{_place(file, name)} is pickled, and loading a pickle can run any code. Where you trust "
        "it, load it yourself and save plain arrays: `np.savez(OUT, **arrays)`, with one array for "
        "each key."
    )


def _place(file: Path, name: str) -> str:
    return f"{name!r} in {file}" if name else str(file)

"""Writes one call's inputs, weights and outputs as raw arrays, for a port in another language."""

import shutil
from importlib.resources import files
from pathlib import Path

import numpy as np

from tracediff.errors import TracediffError
from tracediff.replay.extraction import find_call, weights_of
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.foreign.plain_files import file_name
from tracediff.trace.model import Role
from tracediff.trace.opening import open as open_trace

_HEADER = "tracediff.h"


def extract_plain(source: str, module: str, folder: Path, *, step: int | None, force: bool) -> int:
    """Returns the number of arrays. The header that dumps a port's tensors goes with them."""
    trace = open_trace(source)
    call = find_call(trace, module, step)
    groups = {
        "inputs": {e.slot or "input": e for e in trace.tensors_of(call, Role.INPUT)},
        "weights": {e.path: e for e in weights_of(trace, call)},
        "outputs": {e.slot or "output": e for e in trace.tensors_of(call, Role.OUTPUT)},
    }
    if not force and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise TracediffError(f"{folder} is not empty. Add --force to write into it.")
    count = 0
    try:
        for group, entries in groups.items():
            (folder / group).mkdir(parents=True, exist_ok=True)
            for name, entry in entries.items():
                if not (entry.absent or entry.cached):
                    values, count = _plain(entry.read()), count + 1
                    values.tofile(folder / group / file_name(name.replace("/", "."), values))
        shutil.copyfile(str(files("tracediff.trace.foreign") / _HEADER), folder / _HEADER)
    except OSError as error:
        raise TracediffError(f"cannot write {folder}: {error.strerror}.") from None
    return count


def _plain(values: Array) -> Array:
    """In a type that every language has. A complex number is two floats."""
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    return values.astype("<i8" if dtype_named(values.dtype.name).is_exact else "<f4")

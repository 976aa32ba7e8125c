"""Reads what `torch.save` wrote, with the loader that builds tensors and runs no other code."""

import pickle
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals  # New in 2.6.

from tracediff.recorder import HostTensor, SavedFile, TracediffError, dotted, listed
from tracediff_torch.tensors import host_tensor

_NUMPY_MAKERS: Any = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
_PLAIN_DATA = [
    Namespace,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?SU" + np.typecodes["AllInteger"] + "efdFD"},
    *_NUMPY_MAKERS,
    *((maker, f"numpy.core.multiarray.{maker.__name__}") for maker in _NUMPY_MAKERS),  # NumPy 1.
]


def load(path: Path) -> SavedFile:
    is_zip = is_zipfile(path)
    with safe_globals(_PLAIN_DATA), warnings.catch_warnings(action="ignore"):
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
        except pickle.UnpicklingError:
            classes = listed(sorted(get_unsafe_globals_in_checkpoint(path))) if is_zip else ""
            raise TracediffError(
                f"{path} holds objects ({classes or 'of classes of its own'}), and loading those "
                "can run any code. Save tensors alone: `torch.save(model.state_dict(), FILE)`."
            ) from None
    tensors, tied = {}, {}
    first_names: dict[object, str] = {}
    for key, value in _leaves(saved, ""):
        if key in tensors:
            raise TracediffError(f"{key!r} is in {path} twice. Save each key once.")
        is_tensor = isinstance(value, torch.Tensor)
        tensors[key] = tensor = host_tensor(value) if is_tensor else HostTensor.of(value)
        place = str(tensor.bits.__array_interface__), tensor.dtype
        if tensor.bits.size and (first := first_names.setdefault(place, key)) != key:
            tied[key] = first
    is_flat = isinstance(saved, Mapping) and all(map(torch.is_tensor, saved.values()))
    return SavedFile(tensors, tied, is_state_dict=is_flat)


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Tensors, and arrays of the numbers and lists beside them. A lone text only describes."""
    if isinstance(value, torch.Tensor):
        yield key, value
    elif isinstance(value, np.ndarray | np.generic | int | float | complex) or _is_vector(value):
        yield key, np.asarray(value)
    elif isinstance(value, Mapping | list | tuple):
        for inner, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, dotted(key, inner))


def _is_vector(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return any(all(isinstance(item, kind) for item in value) for kind in (int | float, str))

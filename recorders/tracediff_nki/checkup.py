"""Runs a tiny kernel for `tracediff doctor`, in NKI's simulator and on any Neuron device."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nki
import nki.language as nl
import numpy as np

from tracediff.recorder import HIDDEN, DeviceCheck, kernel

_OPERANDS = HIDDEN, np.square(HIDDEN)


def add(a: Any, b: Any) -> Any:
    out = nl.ndarray(a.shape, dtype=a.dtype, buffer=nl.shared_hbm)
    nl.store(out, nl.add(nl.load(a), nl.load(b)))
    return out


def checks() -> Iterator[DeviceCheck]:
    yield DeviceCheck("simulator", lambda: nki.simulate(nki.jit(add))(*_OPERANDS), _in_numpy)
    if Path("/dev/neuron0").exists():
        yield DeviceCheck("neuron", lambda: nki.jit(add)(*_OPERANDS), _in_numpy)


def _in_numpy() -> None:
    kernel(np.add)(*_OPERANDS)

"""The frameworks that a kernel may be in, and their tensors as plain values."""

import sys
from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import Any

import numpy as np

from tracediff.capture.arrays import Arrays, NumpyArrays
from tracediff.capture.recorder import installed_recorders
from tracediff.capture.tensors.host_tensors import one_value_an_element
from tracediff.capture.tensors.packer import pack
from tracediff.capture.tensors.quantized import Quantized
from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.in_memory import InMemory
from tracediff.trace.quantized.decoding import Packed
from tracediff.trace.quantized.packing import Packing

NUMPY = NumpyArrays()


def frameworks() -> list[Arrays]:
    """Those that the program has imported."""
    return [*(_loaded(name) for module, name in _homes().items() if module in sys.modules), NUMPY]


def framework_of(value: object) -> Arrays | None:
    return next((framework for framework in frameworks() if framework.owns(value)), None)


def values_of(result: Any) -> Array:
    """A copy of a tensor or a number, in its own type. A quantised one is decoded."""
    framework = framework_of(result)
    quantized = framework.as_quantized(result) if framework else result
    if not isinstance(quantized, Quantized):
        return np.array(one_value_an_element(_on_host(result)).values(), order="C")
    packed = pack(quantized, _on_host)
    return np.array(Packed(InMemory(packed.bits), Packing.of(packed.packing or {})).decoded())


def _on_host(value: Any) -> HostTensor:
    return (framework_of(value) or NUMPY).to_host(value)


@cache
def _homes() -> Mapping[str, str]:
    return {k: v for one in installed_recorders().values() for k, v in one.arrays.items()}


@cache
def _loaded(name: str) -> Arrays:
    framework: Arrays = resolve_name(name)()
    return framework

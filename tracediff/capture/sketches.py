"""Stores a sketch in place of a result that is too large, and for `--sketch-weights`."""

from typing import Any

import numpy as np

from tracediff.measure.sketches.summarising import summarise
from tracediff.trace.dtypes import Array, HostTensor, dtype_named
from tracediff.trace.in_memory import InMemory
from tracediff.trace.model import Entry, Role
from tracediff.trace.quantized.decoding import as_decoded
from tracediff.trace.writer import TraceWriter

_OF_WEIGHTS = (Role.PARAMETER, Role.BUFFER, Role.GRADIENT, Role.STATE)
_LARGEST_WHOLE = 1 << 14
"""Norms and biases stay whole. They take little room, and say how layers were fused or folded."""
_LARGEST_RESULT, _MOST_IN_RESULTS = 1 << 22, 1 << 25
"""Elements: of one result that is stored whole, and of all of them."""


class Sketches:
    def __init__(self, writer: TraceWriter, *, of_weights: bool) -> None:
        self._writer, self._of_weights = writer, of_weights
        self._room = 0 if of_weights else _MOST_IN_RESULTS
        self._made: dict[tuple[str, str, tuple[int, ...]], Array] = {}

    def add(self, tensor: HostTensor, checksum: str, about: dict[str, Any]) -> Entry | None:
        """None for a tensor that is to be stored whole."""
        if tensor.bits.size <= _LARGEST_WHOLE or tensor.placement:
            return None
        if about.get("role") is Role.RESULT:
            if self._writer.holds(checksum):
                return None
            if tensor.bits.size <= min(_LARGEST_RESULT, self._room):
                self._room -= tensor.bits.size
                return None
        else:
            is_float = tensor.packing or not dtype_named(tensor.dtype).is_exact
            if not (self._of_weights and about.get("role") in _OF_WEIGHTS and is_float):
                return None
        stored: dict[str, Any] = {"dtype": tensor.dtype, "shape": tensor.bits.shape}
        stored |= {"packing": tensor.packing, "data": InMemory(tensor.bits)}
        whole = as_decoded(Entry(id=0, **about, **stored))
        # Tied weights repeat, and so do one step's updates as the next step's parameters.
        if (key := (checksum, whole.dtype, whole.shape)) not in self._made:
            form, summary = summarise(whole, None)
            self._made[key] = np.frombuffer(summary.to_bytes(form), np.uint8)
        facts = {"dtype": whole.dtype, "shape": whole.shape, "checksum": checksum}
        return self._writer.add_sketch(self._made[key], **about, **facts)

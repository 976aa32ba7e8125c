"""Finds a branch that a gate has shut, as LayerScale and zero initialisation do.

The results around such a branch agree whatever it computes, so they are no evidence for it.
"""

import numpy as np

from tracediff.align.sampling import sample_positions
from tracediff.align.side import Side, module_key
from tracediff.measure.gathering import elements_at
from tracediff.measure.sketches.samples import is_sketched, known_values
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Entry, Role

_SHUT = 5e-3


def is_muted(side: Side, branch: Entry, call_id: int) -> bool:
    """Whether a tensor can hardly show in the results of the call that it goes into."""
    call = side.trace.calls[call_id]
    children = side.children.get(call.id, ())
    own = (side.weights[key] for key in side.owned.get(module_key(call), ()))
    # A table that a block keeps, such as a class token, may be zero and gate nothing.
    gates = [
        weight
        for weight in own
        if weight.role is Role.PARAMETER and not weight.name.endswith("bias")
        if not children or len(weight.shape) < 2 or weight.size == 1
    ]
    inner = [
        e for c in children for role in (Role.INPUT, Role.OUTPUT) for e in side.tensors(c, role)
    ]
    gates += [entry for entry in inner if entry.role is Role.OUTPUT and not entry.cached]
    if any(_size(_sample(gate)) < _SHUT for gate in filter(_is_float, gates)):
        return True
    result = side.main_tensor(call, Role.OUTPUT)
    if result is None or not (_is_float(result) and _is_float(branch)):
        return False
    earlier = (e for e in (*side.tensors(call, Role.INPUT), *inner) if e.id < branch.id)
    least = _SHUT * _size(_sample(branch))
    return any(
        _size(_sample(result) - _sample(entry)) < least
        for entry in earlier
        if _is_float(entry) and entry.shape == result.shape
        if is_sketched(View(entry)) == is_sketched(View(result))
    )


def _is_float(entry: Entry) -> bool:
    return bool(entry.size) and not (entry.absent or dtype_named(entry.dtype).is_exact)


def _sample(entry: Entry) -> Array:
    view = View(entry)
    if is_sketched(view):
        return known_values(view)[0].real.astype(np.float64)
    return elements_at(view.elements(), sample_positions(view.size)).real.astype(np.float64)


def _size(values: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(values).mean()))

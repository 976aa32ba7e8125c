"""Sees through half-precision results that were widened to be saved, as NumPy demands."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from tracediff.align.sampling import sample_positions
from tracediff.measure.gathering import elements_at
from tracediff.measure.sketches.samples import is_sketched, known_values
from tracediff.measure.view import View
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage

_RESULTS = (Stage.ACTIVATIONS, Stage.LOGITS, Stage.GRADIENTS)
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}
_MOST_TENSORS = 32
_FEWEST_VALUES = 8


def is_named_result(entry: Entry) -> bool:
    """Weights and inputs are left out: a float32 run is often given half-precision ones."""
    return entry.role is Role.NAMED and entry.stage in _RESULTS


def narrower_type(entries: Iterable[Entry]) -> str | None:
    """The half-precision type that most of one side's named results were computed in."""
    wide = [e for e in entries if is_named_result(e) and e.dtype in ("float32", "float64")]
    spread = wide[:: len(wide) // _MOST_TENSORS + 1]
    shown = {entry: name for entry in spread if (name := _type_shown(entry))}
    votes = Counter(shown.values())
    return next((name for name in _SIGNIFICANT_BITS if 2 * votes[name] > votes.total()), None)


def _type_shown(entry: Entry) -> str | None:
    """None if the values are too few or too round to tell, as counts and masks are."""
    if entry.absent or not entry.size:
        return None
    view = View(entry)
    if is_sketched(view):
        sample = known_values(view)[0]
    else:
        sample = elements_at(view.elements(), sample_positions(entry.size))
    sizes = np.unique(np.abs(sample[np.isfinite(sample) & (sample != 0)]).astype(np.float64))
    if sizes.size < _FEWEST_VALUES or not (sizes % 1).any():
        return None
    for name, bits in _SIGNIFICANT_BITS.items():
        digits = np.frexp(sizes)[0] * 2**bits
        if not (digits % 1).any():
            # Rounded numbers use their last bit at every size. Those on a grid do only when large.
            uses_last_bit = (digits[: sizes.size // 2] % 2).mean() >= 0.25
            return name if uses_last_bit else None
    return entry.dtype

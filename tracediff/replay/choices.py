"""Finds mixtures of experts whose port lists each token's choices in another order.

Their weights, indices and shares belong together, and often only some of them are paired. Feeding
those would give an expert another's weight.
"""

import numpy as np

from tracediff.align.model import Alignment, Pair
from tracediff.measure.floats import LARGEST_READ
from tracediff.trace.model import Entry
from tracediff.trace.stages import Stage

REORDERED = "the port lists its choices of experts in another order"


def within_reordered_blocks(alignment: Alignment) -> set[Entry]:
    """The candidate's tensors inside such blocks, without each block's own inputs and outputs."""
    trace = alignment.candidate
    choosers = (pair.candidate.entry.call for pair in alignment.pairs if _is_reordered(pair))
    blocks = {trace.calls[call].parent for call in choosers if call is not None} - {None}
    return {
        entry
        for entry in (trace if blocks else ())
        if any(call.parent in blocks for call in trace.lineage(entry.call))
    }


def _is_reordered(pair: Pair) -> bool:
    views = pair.reference, pair.candidate
    if pair.candidate.entry.stage is not Stage.ACTIVATIONS or not pair.is_measurable:
        return False
    if len(pair.reference.shape) < 2 or pair.reference.size > LARGEST_READ or pair.is_sampled:
        return False
    if any(view.dtype.kind != "integer" for view in views):
        return False
    ref, cand = (view.read().astype(np.int64) for view in views)
    are_the_same = (np.sort(ref) == np.sort(cand)).all(axis=-1)
    return bool((are_the_same & (ref != cand).any(axis=-1)).any())

"""Recognises a mixture of experts, and what a token that went to another expert does to it."""

import math
from collections import Counter
from itertools import pairwise

import numpy as np

from tracediff.align.names import without_numbers
from tracediff.align.side import Side, is_stack
from tracediff.measure.sketches.estimates import Estimate
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Call

ROUTED = "its tokens were routed by a near tie"
REORDERED = "the same experts were chosen, in another order"
WITHIN_THE_BLOCK = (ROUTED, REORDERED)
"""Differences that end where the experts' results are joined, and so do not travel on as noise."""

MOST_TIPPED = 0.34
TIPPED_ERROR = 2


def expert_counts(router: Call, block: Call, side: Side) -> set[int]:
    """The sizes of the router's matrices for which its block has as many sets of weights."""
    weights = [w for (_, name), w in side.weights.items() if name.startswith(block.path)]
    own = [w for w in weights if w.path.startswith(f"{router.path}.")]
    others = [w for w in weights if w not in own and len(w.shape) > 1]
    stacked = {weight.shape[0] for weight in others if is_stack(weight.shape)}
    alike = Counter((without_numbers(weight.path), weight.shape) for weight in others)
    sizes = {size for weight in own if len(weight.shape) == 2 for size in weight.shape if size > 1}
    return sizes & (stacked | set(alike.values()))


def tipped_groups(measured: Estimate, allowed: float, router: str, is_tie: Array) -> str:
    """A sketch shows only which groups of tokens differ. Their ties must account for as much."""
    differing = measured.rows.errors > allowed * measured.rows.sizes
    edges = np.array(measured.form.bounds) * len(is_tie) / measured.form.size
    groups = [is_tie[math.floor(start) : math.ceil(stop)] for start, stop in pairwise(edges)]
    shares = np.array([group.mean(axis=0) for group in groups])
    reach = TIPPED_ERROR * np.sqrt(shares) * measured.rows.sizes[:, None]
    is_within = (measured.rows.errors[:, None] <= reach)[differing].all(axis=0).any()
    is_rare = measured.typical_row <= math.sqrt(MOST_TIPPED)
    if not (differing.any() and is_within and is_rare):
        return ""
    return f"a near tie in {router} can account for the rows that differ"

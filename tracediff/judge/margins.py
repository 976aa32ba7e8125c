"""The one test of whether rounding can have tipped a choice: an argmax, an expert, a code, a token.

A choice's margin is how far its scores are from giving another answer. Where the margins were
recorded, `is_near_tie` tests each. Where they were not, they are taken to be spread evenly, and
the other functions say how many would pass that same test.
"""

import math
from typing import Any

import numpy as np

from tracediff.judge import tuning
from tracediff.trace.dtypes import Array

_SCORES_THAT_MOVE = 2
"""Each of two rival scores may be off by the whole error, in opposite directions."""


def is_near_tie(margin: Array | float, error: Array | float) -> Any:
    """Whether scores that are each off by at most `error` can close this margin. It broadcasts."""
    return margin <= _SCORES_THAT_MOVE * error


def peak_error(typical: Any) -> Any:
    """The largest error among some scores, where only their root mean square error is known."""
    return tuning.DEVIATIONS * typical


def tip_chance(error: Array | float, spacing: float) -> Any:
    """The share of choices that are near ties, if margins are spread evenly up to `spacing`."""
    return np.minimum(_SCORES_THAT_MOVE * error / spacing, 1.0) if spacing else 1.0


def most_tips(expected: float) -> float:
    """How many choices may tip by chance, where this many are expected to."""
    if expected < tuning.LEAST_EXPECTED_TIPS:
        return 0.0
    return expected + tuning.DEVIATIONS * math.sqrt(expected) + 1

"""Settings that two paired modules must share, even where this input hides their effect."""

import math
import re

from tracediff.judge.model import Check
from tracediff.trace.model import Call

_EPS = re.compile(r"(^|_)eps(ilon)?$")


def eps_check(reference: Call, candidate: Call) -> Check | None:
    """A norm's eps matters only to small inputs, so a wrong one may not show in the values."""
    ours, theirs = _eps(reference), _eps(candidate)
    if ours is None or theirs is None or math.isclose(ours, theirs, rel_tol=0.01):
        return None
    return Check.failed("eps", f"eps is {theirs:g}, not {ours:g}")


def _eps(call: Call) -> float | None:
    found = {v for k, v in call.settings.items() if _EPS.search(k) and isinstance(v, float)}
    return found.pop() if len(found) == 1 else None

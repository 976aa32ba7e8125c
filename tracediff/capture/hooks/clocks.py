"""Makes the program's clocks jump, so that no time that it reports can repeat by chance."""

import time
from collections.abc import Callable
from functools import partial
from itertools import count

from tracediff.capture.calls.describe import is_called_by_user
from tracediff.capture.hooks.patches import Patches

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")


def skew_clocks(patches: Patches) -> None:
    """Each reading by the user's own code is a second later. Libraries keep their deadlines."""
    seconds = count()

    def read(unit: int, original: Callable[[], float]) -> float:
        return original() + (unit * next(seconds) if is_called_by_user(directly=True) else 0)

    for name in _CLOCKS:
        patches.wrap(time, name, partial(read, 1))
        patches.wrap(time, f"{name}_ns", partial(read, 10**9))

"""A progress bar on stderr, shown only on a terminal and only once the work proves long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_QUIET_SECONDS = 0.5


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields the function to call with each amount of work done."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
    task = bar.add_task(description, total=total)
    show_at = time.monotonic() + _QUIET_SECONDS

    def advance(amount: float) -> None:
        bar.advance(task, amount)
        if time.monotonic() > show_at:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()

"""Checks many tensors against their checksums, wherever pairs are being measured."""

from collections.abc import Iterable

from tracediff.measure.executor import Task, run_all
from tracediff.trace.model import Entry


def verify_all(entries: Iterable[Entry]) -> None:
    """Raise DamagedTraceError for the first entry whose bits are not those recorded."""
    tasks = (Task(entry.data.verify, entry.size) for entry in entries if entry.data is not None)
    for _ in run_all("Checking", tasks):
        pass

"""A run of a model that may turn out to have only created its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from tracediff.capture.channel import Channel
from tracediff.trace.model import Entry


class DryRun:
    """It is recorded like any other, since only what the program does next shows what it was."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._steps = channel, channel.steps
        self._entries: list[Entry] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        listeners = self._steps.entry_listeners
        listeners.append(self._entries.append)
        try:
            yield
        finally:
            listeners.remove(self._entries.append)

    def retract(self, note: str) -> None:
        """Take the run out of the trace, unless training has used it."""
        self._channel.deliver(partial(self._retract, note))

    def _retract(self, note: str) -> None:
        entries, self._entries, step = self._entries, [], self._steps.step
        if entries and not step.losses and all(entry.step == step.number for entry in entries):
            self._steps.retract(entries)
            self._steps.note(note)

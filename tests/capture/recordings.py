"""Makes recordings in tests, and looks things up in them."""

from contextlib import contextmanager

import tracediff


class Recording:
    """Usable once the block that made it has ended."""

    def __init__(self, path):
        self.path = path

    @property
    def trace(self):
        return tracediff.open(self.path)

    @property
    def notes(self):
        return " ".join(self.trace.notes)

    def entries(self, stage=None, step=0, **fields):
        wanted = {"stage": stage, "step": step} | fields
        return [
            entry
            for entry in self.trace
            if all(value is None or getattr(entry, key) == value for key, value in wanted.items())
        ]

    def labels(self, stage=None, step=0, **fields):
        return [entry.label for entry in self.entries(stage, step, **fields)]

    def entry(self, stage, label, step=0):
        (found,) = (entry for entry in self.entries(stage, step) if entry.label == label)
        return found

    def read(self, stage, label, step=0):
        return self.entry(stage, label, step).read()

    def paths(self, step=0):
        """The path of each call, in order."""
        return [call.path for call in self.trace.calls.values() if call.step == step]

    def call(self, path):
        return next(call for call in self.trace.calls.values() if call.path == path)

    def steps(self, stage):
        return sorted({entry.step for entry in self.entries(stage, step=None)})


@contextmanager
def recording(folder, **options):
    made = Recording(folder / f"trace-{len(list(folder.iterdir()))}")
    with tracediff.record(made.path, **options):
        yield made

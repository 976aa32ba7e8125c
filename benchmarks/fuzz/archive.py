"""Any bytes as an archive: it is refused, or it holds the tensors that it was made with."""

from pathlib import Path

from benchmarks.fuzz.sample import sample_archive
from tracediff.measure.verification import audit
from tracediff.trace import opening


class Target:
    def __init__(self, folder: Path) -> None:
        sample = sample_archive(folder, "logits", "loss")
        self.seeds = [sample.read_bytes()]
        self._path, self._true = folder / "fuzzed.zip", _contents(sample)

    def read(self, data: bytes) -> None:
        self._path.write_bytes(data)
        trace = opening.open(self._path)
        audit(trace)
        assert not trace.complete or _contents(self._path) == self._true


def _contents(path: Path) -> list[tuple[str, bytes]]:
    return [(entry.name, entry.read().tobytes()) for entry in opening.open(path)]

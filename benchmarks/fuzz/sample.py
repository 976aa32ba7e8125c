"""The small real trace that the fuzzers start from."""

from pathlib import Path

from tracediff.golden.archive import write_archive
from tracediff.golden.selection import Selection

_GOLDEN = Path(__file__).parents[2] / "traces" / "torch.zip"


def sample_archive(folder: Path, *stages: str) -> Path:
    path = folder / "sample.zip"
    write_archive(str(_GOLDEN), str(path), Selection.parse(stages, ()), force=True)
    return path

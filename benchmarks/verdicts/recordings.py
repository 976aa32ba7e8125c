"""The cache of recorded cases, keyed by the source that records them and not by the judge's."""

import hashlib
import shutil
import sys
from collections.abc import Collection
from functools import cache
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
_CACHE = ROOT / ".verdicts_cache"
_SOURCES = (
    "recorders/**/*.py",
    "recorders/**/*.c",
    "tracediff/recorder.py",
    "tracediff/capture/**/*.py",
    "tracediff/trace/writer.py",
    "tracediff/trace/fingerprints.py",
    "examples/training/*.py",
    "benchmarks/ports/*.py",
    "benchmarks/faults/*_faults.py",
    "benchmarks/faults/controls.py",
    "benchmarks/faults/plants.py",
    "benchmarks/faults/subjects.py",
)
_LIBRARIES = ("torch", "mlx", "jax", "transformers", "onnxruntime", "llama-cpp-python")


@cache
def cache_folder() -> Path:
    """The folder for today's recorders, cases and libraries."""
    digest = hashlib.sha256(" ".join(map(version, _LIBRARIES)).encode())
    for path in sorted(path for pattern in _SOURCES for path in ROOT.glob(pattern)):
        digest.update(path.relative_to(ROOT).as_posix().encode() + path.read_bytes())
    return _CACHE / digest.hexdigest()[:16]


def traces_of(case: str) -> tuple[Path, Path]:
    """The reference and the candidate of a case named SUBJECT/FAULT/DTYPE."""
    return cache_folder() / case.partition("/")[0] / "reference", cache_folder() / case


def record_missing(cases: Collection[str]) -> None:
    """Record the cases that the cache lacks, and remove what other recorders left in it."""
    if not (missing := {case for case in cases if not all(map(Path.exists, traces_of(case)))}):
        return
    # These load every framework, which takes longer than most comparisons.
    import transformers

    from benchmarks.faults import running

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    known = {case.name: case for case in running.all_cases()}
    if unknown := missing - known.keys():
        raise ValueError(f"the fault benchmark has no case called {min(unknown)}")
    for stale in set(_CACHE.glob("*")) - {cache_folder()}:
        shutil.rmtree(stale)
    for name in sorted(missing):
        print(f"recording {name}", file=sys.stderr, flush=True)
        running.traces_of(known[name], cache_folder())

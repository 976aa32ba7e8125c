"""Judges one mutant in every way, in a process of its own: it may write out of bounds or hang."""

import faulthandler
import importlib.util
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NamedTuple

import tracediff
from benchmarks.kernels import rivals
from benchmarks.kernels.mutating import Mutant

JUDGES = (
    "`check_kernel`",
    "`assert_close` on the example",
    "On five random inputs",
    "On those, at 1e-2",
)
_MOST_SECONDS = 300
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["benchmarks.kernels.running", "triton.language"])


class Outcome(NamedTuple):
    fails: Mapping[str, bool]
    """For each judge."""
    seconds: float
    report: str


def outcome_of(path: Path, mutant: Mutant) -> Outcome | None:
    """None for a mutant that does not count: it is not wrong, or cannot run even the example."""
    rivals_fail = _apart(_by_rivals, path, mutant)
    if rivals_fail is None:
        return None
    start = time.perf_counter()
    found = _apart(_by_tracediff, path, mutant)
    seconds = time.perf_counter() - start
    # A kernel that crashes has failed. To run out of time is to be wrong, whatever the kernel.
    fails, seconds, report = found or (seconds < _MOST_SECONDS or not mutant.text, seconds, "ENDED")
    return Outcome(dict(zip(JUDGES, [fails, *rivals_fail], strict=True)), seconds, report)


def _apart(work: Callable[[ModuleType, ModuleType | None], Any], path: Path, mutant: Mutant) -> Any:
    with ProcessPoolExecutor(1, _PROCESSES) as pool, TemporaryDirectory() as scratch:
        changed = Path(scratch, path.name)
        changed.write_text(mutant.source)
        try:
            return pool.submit(_in_child, work, changed, path if mutant.text else None).result()
        except BrokenProcessPool:
            return None


def _in_child(work: Callable[..., Any], mutant: Path, original: Path | None) -> Any:
    faulthandler.dump_traceback_later(_MOST_SECONDS, exit=True)
    warnings.simplefilter("ignore")
    return work(_loaded(mutant, "mutant"), original and _loaded(original, "original"))


def _loaded(path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _by_rivals(kernel: ModuleType, original: ModuleType | None) -> list[bool] | None:
    if original:
        try:
            rivals.values(kernel, "candidate", kernel.example())
        except Exception:
            return None
        if not rivals.is_wrong(kernel, original):
            return None
    inputs = list(rivals.random_inputs(kernel))
    return [
        not rivals.is_close(kernel, kernel.example()),
        not all(rivals.is_close(kernel, x) for x in inputs),
        not all(rivals.is_close(kernel, x, **rivals.LOOSE) for x in inputs),
    ]


def _by_tracediff(kernel: ModuleType, original: ModuleType | None) -> tuple[bool, float, str]:
    """A mutant must fail, and a correct kernel must pass."""
    options: Any = {"gradients": kernel.GRADIENTS} if hasattr(kernel, "GRADIENTS") else {}
    start = time.perf_counter()
    report = tracediff.check_kernel(
        kernel.reference, kernel.candidate, *kernel.example(), **options
    )
    fails = report.verdict == "fail" if original else not report.passed
    return fails, time.perf_counter() - start, str(report)

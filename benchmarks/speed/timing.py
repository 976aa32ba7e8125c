"""Times functions, and whole Python processes with their peak memory."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# A process starts with its parent's peak memory as its own, so a small one stands in between.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
_, status, usage = os.wait4(child, 0)
print(f"\\n{time.perf_counter() - start} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
"""
_BYTES_IN_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Run:
    seconds: float
    megabytes: float
    printed: str


def best_cpu_seconds(works: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """The works take turns, so that a busy moment does not fall on one of them alone."""

    def once(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    rounds = [[once(work) for work in works] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds, strict=True)]


def run_python(*arguments: object, status: int = 0) -> Run:
    command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, arguments)]
    # As in any install, compiled modules are kept from one run to the next.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(f"python {arguments} failed:\n{done.stdout}{done.stderr}")
    printed, _, usage = done.stdout.rstrip().rpartition("\n")
    seconds, peak = map(float, usage.split())
    return Run(seconds, peak * _BYTES_IN_RSS_UNIT / 1e6, printed.strip())


def fastest_runs(commands: Sequence[Sequence[object]], repeats: int) -> list[Run]:
    os.sync()  # Or the kernel takes a core to write out the files that were just made.
    rounds = [[run_python(*command) for command in commands] for _ in range(repeats)]
    return [min(runs, key=lambda run: run.seconds) for runs in zip(*rounds, strict=True)]

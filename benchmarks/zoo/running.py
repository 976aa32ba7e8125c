"""Gives each architecture a process of its own, until enough of them have been built."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.zoo import forking
from benchmarks.zoo.architectures import Architecture, library_of
from benchmarks.zoo.building import write_case
from benchmarks.zoo.commands import freeze_objects
from benchmarks.zoo.faults import Fault
from benchmarks.zoo.judging import judged_pair
from benchmarks.zoo.kinds import KINDS
from benchmarks.zoo.results import Pair, Results, Unbuilt
from benchmarks.zoo.sides import Side, Sides
from benchmarks.zoo.tables import progress_line

_SECONDS_TO_BUILD = 20


@dataclass(frozen=True)
class Run:
    results: Results
    seed: int
    kinds: Sequence[str]
    noise: bool
    keeps: bool

    def take(self, architectures: Iterator[Architecture], count: int, jobs: int) -> None:
        """Judges the first `count` that can be built, which are the same for any `jobs`."""
        workers: dict[int, Architecture] = {}
        built = 0
        while True:
            has_room = len(workers) < min(jobs, count - built)
            if has_room and (architecture := next(architectures, None)):
                if self._is_unbuilt(architecture) or not self._kinds_of(architecture):
                    continue
                if self._kinds_left(architecture):
                    workers[self._start(architecture)] = architecture
                else:
                    built += 1
            elif workers:
                worker, code = os.wait()
                architecture = workers.pop(worker)
                self._finish(architecture, forking.exit_status(code))
                built += not self._is_unbuilt(architecture)
            else:
                return

    def _start(self, architecture: Architecture) -> int:
        library_of(architecture.family)  # Imported here, it serves later workers too.
        freeze_objects()
        return forking.start(partial(self._work_on, architecture))

    def _finish(self, architecture: Architecture, status: int) -> None:
        if status and not self._case_file(architecture).exists():
            self._give_up(architecture, forking.describe_status(status))
        elif status:
            _say(f"{architecture} is unfinished: its process {forking.describe_status(status)}")
        if not self.keeps or self._is_unbuilt(architecture):
            shutil.rmtree(self._case_file(architecture).parent, ignore_errors=True)

    def _work_on(self, architecture: Architecture) -> None:
        start = time.perf_counter()
        file = self._case_file(architecture)
        file.parent.mkdir(parents=True, exist_ok=True)
        forking.limit_cpu(_SECONDS_TO_BUILD)
        try:
            write_case(architecture, self.seed, file)
            forking.limit_cpu(forking.CPU_SECONDS)
            sides = Sides(file)
        except Exception as problem:
            self._give_up(architecture, forking.in_one_line(problem))
            return
        freeze_objects()
        for kind in self._kinds_left(architecture):
            pair = judged_pair(sides, self.seed, str(architecture), kind, noise=self.noise)
            self.results.add(pair)
            _say(progress_line(pair))
            if self.keeps and not pair.skipped:
                _say_how_to_run(pair, sides)
        _say(f"{architecture} took {time.perf_counter() - start:.0f} s")

    def _give_up(self, architecture: Architecture, reason: str) -> None:
        self.results.add(Unbuilt(self.seed, str(architecture), reason))
        _say(f"{architecture} cannot be built: {reason}")

    def _case_file(self, architecture: Architecture) -> Path:
        name = f"{self.seed}-{architecture.family}-{architecture.name}"
        return self.results.folder.absolute() / "cases" / name / "case.pt"

    def _is_about(self, record: Pair | Unbuilt, architecture: Architecture) -> bool:
        return (record.seed, record.architecture) == (self.seed, str(architecture))

    def _is_unbuilt(self, architecture: Architecture) -> bool:
        return any(self._is_about(record, architecture) for record in self.results.unbuilt())

    def _kinds_of(self, architecture: Architecture) -> list[str]:
        return [kind for kind in self.kinds if KINDS[kind].suits(architecture)]

    def _kinds_left(self, architecture: Architecture) -> list[str]:
        done = {pair.kind for pair in self.results.pairs() if self._is_about(pair, architecture)}
        return [kind for kind in self._kinds_of(architecture) if kind not in done]


def _say_how_to_run(pair: Pair, sides: Sides) -> None:
    kind = KINDS[pair.kind]
    fault = Fault.parse(pair.fault) if pair.fault else None
    _say(f"  reports    {sides.folder / pair.kind}")
    _say(f"  reference  python {shlex.join(sides.program(Side(kind.reference)))}")
    _say(f"  candidate  python {shlex.join(sides.program(Side(kind.candidate, fault)))}")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)

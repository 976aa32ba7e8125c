"""The sides of one case. Each is run once, and recorded once, however many pairs it is in."""

import math
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.zoo import cases, programs
from benchmarks.zoo.commands import run_command
from benchmarks.zoo.faults import Fault, possible_faults
from benchmarks.zoo.forking import ForkError, describe_status, value_from_fork
from benchmarks.zoo.kinds import Kind

LEAST_MOVE = 1e-4
_TRIES_OF_A_CHANGE = 8

Outputs = list[NDArray[np.float64]]


class CrashError(Exception):
    """One of tracediff's commands did not finish, on programs that run well without it."""

    @classmethod
    def of(cls, command: str, status: int, log: Path) -> "CrashError":
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return cls(f"{command} {describe_status(status)}: {last_line:.200}")


@dataclass(frozen=True)
class Side:
    variant: str
    fault: Fault | None = None

    @property
    def arguments(self) -> list[str]:
        return [self.variant, str(self.fault)] if self.fault else [self.variant]


class Sides:
    def __init__(self, file: Path) -> None:
        self.folder = file.parent
        self.model = cases.preload(file).model
        """Only to be looked at, since every fork starts with it."""
        self._file = file
        self._outputs: dict[Side, Outputs] = {}
        self._statuses: dict[Path, int] = {}

    def program(self, side: Side) -> list[str]:
        """The words that follow `python` or `tracediff record`."""
        return ["-m", "benchmarks.zoo.side", str(self._file), *side.arguments]

    def move(self, reference: Side, candidate: Side) -> float:
        """How far the results differ when nothing is recorded. Raises if a side cannot run."""
        for side in (reference, candidate):
            if side not in self._outputs:
                self._outputs[side] = value_from_fork(partial(_outputs_of, self._file, side))
        return relative_error(self._outputs[reference], self._outputs[candidate])

    def effect(self, fault: Fault) -> float:
        """How far the fault alone moves the results, in float32."""
        return self.move(Side("float32"), Side("float32", fault))

    def draw_fault(self, kind: Kind, generator: random.Random) -> Fault | None:
        """A fault that runs and moves the results, if a few tries find one."""
        for change in generator.sample(kind.changes, len(kind.changes)):
            faults = possible_faults(self.model, change)
            generator.shuffle(faults)
            for fault in faults[:_TRIES_OF_A_CHANGE]:
                try:
                    if LEAST_MOVE < self.effect(fault) < math.inf:
                        return fault
                except ForkError:
                    continue
        return None

    def trace(self, side: Side, *options: str) -> Path:
        """The side as `tracediff record` records it with these options."""
        name = "+".join([*side.arguments, *(option.lstrip("-") for option in options)])
        trace = self.folder / "traces" / name
        log = trace.with_name(f"{name}.log")
        if trace not in self._statuses:
            trace.parent.mkdir(exist_ok=True)
            words = ["record", *options, "--force", "-o", trace, *self.program(side)]
            self._statuses[trace] = run_command(words, trace.with_name(f"{name}.out"), log)
        if status := self._statuses[trace]:
            raise CrashError.of("record", status, log)
        return trace


def relative_error(reference: Outputs, candidate: Outputs) -> float:
    """The largest relative L2 error of any output. It is infinite if one cannot be measured."""
    errors = [0.0]
    if [x.shape for x in reference] != [x.shape for x in candidate]:
        return math.inf
    for ours, theirs in zip(reference, candidate, strict=True):
        error = float(np.linalg.norm(theirs - ours) / (np.linalg.norm(ours) or 1))
        errors.append(error if math.isfinite(error) else math.inf)
    return max(errors)


def _outputs_of(file: Path, side: Side) -> Outputs:
    variant = programs.VARIANTS[side.variant]
    output = programs.run(file, variant, side.fault)
    if variant.in_mlx:
        return [np.array(output, dtype=np.float64)]
    return [tensor.detach().double().numpy() for tensor in programs.float_tensors(output)]

"""Makes one pair, and asks tracediff about it in each way."""

import json
import random
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.zoo.commands import run_command
from benchmarks.zoo.forking import ForkError
from benchmarks.zoo.kinds import KINDS
from benchmarks.zoo.results import CHECK, COMPARE, CRASH, NOISE, Answer, Divergence, Pair
from benchmarks.zoo.sides import CrashError, Side, Sides

_SHARE_CHECKED = 0.2


def judged_pair(sides: Sides, seed: int, architecture: str, name: str, *, noise: bool) -> Pair:
    """The pair of the kind with that `name`. Its draws do not depend on the other kinds."""
    kind = KINDS[name]
    generator = random.Random(f"{seed} {architecture} {name}")
    is_sampled = generator.random() < _SHARE_CHECKED
    pair = Pair(seed, architecture, name, kind.is_half, is_sampled=is_sampled)
    fault = sides.draw_fault(kind, generator)
    if kind.changes and fault is None:
        return replace(pair, skipped="no such fault moves the results")
    reference, candidate = Side(kind.reference), Side(kind.candidate, fault)
    try:
        pair = replace(pair, moved=sides.move(reference, candidate))
    except ForkError as problem:
        return replace(pair, skipped=f"a side does not run: {problem}")
    if fault:
        pair = replace(pair, fault=str(fault), effect=sides.effect(fault))
    judge = _Judge(sides, reference, candidate, sides.folder / name)
    pair.answers[COMPARE] = judge.answer(COMPARE)
    if noise and kind.is_half:
        pair.answers[NOISE] = judge.answer(NOISE)
    if is_sampled or not pair.outcome(COMPARE).is_right:
        pair.answers[CHECK] = judge.answer(CHECK)
    return pair


@dataclass(frozen=True)
class _Judge:
    sides: Sides
    reference: Side
    candidate: Side
    folder: Path
    """For the pair's reports, and the traces of its check."""

    def answer(self, way: str) -> Answer:
        """Its time includes any recording that no earlier pair has needed."""
        start = time.perf_counter()
        try:
            answer = self._answer_of(self._command(way), way)
        except CrashError as crash:
            answer = Answer(CRASH, str(crash))
        return replace(answer, seconds=round(time.perf_counter() - start, 2))

    def _command(self, way: str) -> list[object]:
        if way == CHECK:
            both = (self.reference, self.candidate)
            programs = [shlex.join(self.sides.program(side)) for side in both]
            return ["check", *programs, "--force", "-o", self.folder / "traces"]
        options = ["--noise"] if way == NOISE else []
        reference = self.sides.trace(self.reference, *options)
        return ["compare", reference, self.sides.trace(self.candidate)]

    def _answer_of(self, command: Sequence[object], way: str) -> Answer:
        self.folder.mkdir(exist_ok=True)
        data, text, log = (self.folder / f"{way}.{suffix}" for suffix in ("json", "txt", "log"))
        data.unlink(missing_ok=True)
        status = run_command([*command, "--json", data], text, log)
        if not (data.exists() and text.read_text()):
            raise CrashError.of(str(command[0]), status, log)
        report = json.loads(data.read_text())
        headline = text.read_text().splitlines()[0].removeprefix(report["verdict"].upper())
        first = report["first_divergence"]
        return Answer(report["verdict"], headline.strip(), first and self._divergence(first))

    def _divergence(self, first: dict[str, Any]) -> Divergence:
        place = first["candidate"] or first["reference"]
        fault = self.candidate.fault
        is_at_fault = fault is not None and fault.is_at(place, self.sides.model)
        return Divergence(place, first["stage"], first["kind"], is_at_fault)

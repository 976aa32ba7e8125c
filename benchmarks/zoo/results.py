"""What is kept of each pair, and the files that let a run resume."""

from enum import StrEnum
from pathlib import Path
from typing import TypeVar

import msgspec

CRASH = "crash"
WAYS = COMPARE, NOISE, CHECK = ("compare", "noise", "check")
"""The ways of judging a pair."""

T = TypeVar("T")


class Outcome(StrEnum):
    PASSED = "passed"
    FALSE_ALARM = "false alarm"
    CAUGHT = "caught"
    MISSED = "missed"
    UNDECIDED = "undecided"
    CRASHED = "crashed"

    @property
    def is_right(self) -> bool:
        return self in (Outcome.PASSED, Outcome.CAUGHT)


class Divergence(msgspec.Struct, frozen=True):
    place: str
    stage: str
    kind: str | None
    is_at_fault: bool
    """Whether the place is the module in which a fault was planted."""


class Answer(msgspec.Struct, frozen=True):
    """What one way of judging says of a pair."""

    verdict: str
    """The report's, or `CRASH` if there is no report."""
    headline: str
    first: Divergence | None = None
    seconds: float = 0.0


class Pair(msgspec.Struct, frozen=True):
    seed: int
    architecture: str
    kind: str
    is_half: bool
    skipped: str | None = None
    """Why there is no such pair, such as that the model does not run in bfloat16."""
    fault: str | None = None
    effect: float | None = None
    """The relative error that the fault alone gives the results, in float32."""
    moved: float | None = None
    """The relative error of the candidate's results. None if it is not finite."""
    is_sampled: bool = False
    """Whether it was drawn for `check`, whatever `compare` would say."""
    answers: dict[str, Answer] = {}

    def outcome(self, way: str) -> Outcome:
        verdict = self.answers[way].verdict
        if verdict == "pass":
            return Outcome.MISSED if self.fault else Outcome.PASSED
        if verdict == "fail":
            return Outcome.CAUGHT if self.fault else Outcome.FALSE_ALARM
        return Outcome.CRASHED if verdict == CRASH else Outcome.UNDECIDED


class Unbuilt(msgspec.Struct, frozen=True):
    seed: int
    architecture: str
    reason: str


class Results:
    """A folder with a JSON line for each finished pair, and for each model that was not built."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = {Pair: folder / "pairs.jsonl", Unbuilt: folder / "unbuilt.jsonl"}

    def add(self, record: Pair | Unbuilt) -> None:
        """A line is one write, so several processes may add at once."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._files[type(record)].open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def pairs(self) -> list[Pair]:
        return _read(self._files[Pair], Pair)

    def unbuilt(self) -> list[Unbuilt]:
        return _read(self._files[Unbuilt], Unbuilt)


def _read(file: Path, record: type[T]) -> list[T]:
    text = file.read_bytes() if file.exists() else b""
    finished_lines = text.split(b"\n")[:-1]
    return [msgspec.json.decode(line, type=record) for line in finished_lines]

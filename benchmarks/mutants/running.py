"""Draws the mutants of a subject, and judges each."""

import random
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path

import numpy as np

import tracediff
from benchmarks.faults.rivals import final_error
from benchmarks.mutants.mutations import Mutation, mutations_in
from benchmarks.mutants.subjects import Build, Subject
from benchmarks.ports.in_process import checked, with_noise
from tracediff.pipeline import result_of
from tracediff.report.faults import Explanation
from tracediff.trace.dtypes import Array

DTYPES = ("float32", "bfloat16")
LEAST_MOVE = 1e-4


@dataclass(frozen=True)
class Outcome:
    subject: Subject
    mutation: Mutation | None
    dtype: str
    verdict: str
    first: Explanation | None
    error: float
    """The relative L2 error of the final results, which is all that the rival looks at."""
    verdict_with_noise: str
    verdict_of_check: str | None
    """In half precision, where the reference's noise and the replay can change the verdict."""

    @property
    def names_the_line(self) -> bool:
        if self.first is None or self.mutation is None:
            return False
        file, lines = self.mutation.code.co_filename, self.mutation.lines
        return any(x.file == file and x.line in lines for x in self.first.lines.candidate[:3])


def outcomes(subject: Subject, folder: Path, count: int, seed: int) -> Iterator[Outcome]:
    """First those of the code as it is, and then of `count` mutants, if it has so many."""
    folder /= subject.name
    reference, noisy = (recorded(subject.reference, "float32", folder / name) for name in "ab")
    with_noise(noisy, partial(_run, subject.reference, "float32"))

    def judged(mutation: Mutation | None, dtype: str) -> Outcome:
        candidate = recorded(subject.candidate, dtype, folder / "candidate")
        findings = result_of(reference, [candidate]).worst
        found = findings.verdict, findings.first_divergence, final_error(findings.judgement)
        sides = partial(_run, subject.reference, "float32"), partial(_run, subject.candidate, dtype)
        outcome = Outcome(
            subject,
            mutation,
            dtype,
            *found,
            verdict_with_noise=result_of(noisy, [candidate]).verdict,
            verdict_of_check=None if dtype == "float32" else _checked(sides, folder / "check"),
        )
        shutil.rmtree(candidate)
        return outcome

    yield from (judged(None, dtype) for dtype in DTYPES)
    expected = subject.candidate("float32")()
    mutations = mutations_in(lambda: subject.candidate("float32")(), subject.files)
    random.Random(f"{seed} {subject.name}").shuffle(mutations)
    for mutation in islice((m for m in mutations if _moves(subject, m, expected)), count):
        with mutation.applied():
            found = [judged(mutation, dtype) for dtype in DTYPES]
        yield from found


def _moves(subject: Subject, mutation: Mutation, expected: Array) -> bool:
    """Whether the mutant runs, in both types, and gives other outputs of the same shape."""
    try:
        with mutation.applied(), warnings.catch_warnings(action="ignore"):
            given = subject.candidate("float32")()
            move = np.linalg.norm(given - expected) / np.linalg.norm(expected)
            has_moved = given.shape == expected.shape and not move < LEAST_MOVE
            return has_moved and subject.candidate("bfloat16")().shape == expected.shape
    except Exception:
        return False


def _checked(sides: Sequence[Callable[[], Array]], folder: Path) -> str:
    with redirect_stderr(StringIO()):
        verdict = checked(sides[0], sides[1], folder).verdict
    shutil.rmtree(folder)
    return verdict


def _run(build: Build, dtype: str) -> Array:
    return build(dtype)()


def recorded(build: Build, dtype: str, path: Path) -> Path:
    with tracediff.record(path):
        _run(build, dtype)
    return path

"""Draws the mutants of a subject, and judges each."""

import random
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

import tracediff
from benchmarks.faults.rivals import final_error
from benchmarks.mutants.mutations import Mutation, mutations_in
from benchmarks.mutants.subjects import Build, Subject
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

    @property
    def names_the_line(self) -> bool:
        if self.first is None or self.mutation is None:
            return False
        file, lines = self.mutation.code.co_filename, self.mutation.lines
        return any(x.file == file and x.line in lines for x in self.first.lines.candidate[:3])


def outcomes(subject: Subject, folder: Path, count: int, seed: int) -> Iterator[Outcome]:
    """First those of the code as it is, and then of `count` mutants, if it has so many."""
    reference = recorded(subject.reference, "float32", folder / subject.name / "reference")

    def judged(mutation: Mutation | None, dtype: str) -> Outcome:
        candidate = recorded(subject.candidate, dtype, folder / subject.name / "candidate")
        findings = result_of(reference, [candidate]).worst
        found = findings.verdict, findings.first_divergence, final_error(findings.judgement)
        outcome = Outcome(subject, mutation, dtype, *found)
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


def recorded(build: Build, dtype: str, path: Path) -> Path:
    with tracediff.record(path):
        build(dtype)()
    return path

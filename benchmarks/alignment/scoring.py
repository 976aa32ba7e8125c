"""Records one case, and scores its four alignments."""

from pathlib import Path

import tracediff
from benchmarks.alignment.cases import CASES
from benchmarks.alignment.oracle import Oracle, Score
from benchmarks.alignment.scramble import scrambled
from tracediff.config.settings import Config
from tracediff.pipeline import aligned


def scores(case: str, folder: Path) -> dict[str, Score]:
    names = ("reference", "correct", "faulty")
    ports = zip(names, CASES[case](folder / "checkpoint"), strict=True)
    reference, correct, faulty = (tracediff.open(port.record(folder / n)) for n, port in ports)
    if [entry.shape for entry in correct] != [entry.shape for entry in faulty]:
        raise ValueError(f"the fault in {case} changes which calls are made")
    if tracediff.compare(reference, faulty).passed:
        raise ValueError(f"the fault in {case} has no effect")
    oracle = Oracle(reference, correct)
    candidates = {
        "correct": correct,
        "correct, scrambled": scrambled(correct),
        "faulty": faulty,
        "faulty, scrambled": scrambled(faulty),
    }
    return {name: oracle.score(aligned(reference, c, Config())) for name, c in candidates.items()}

"""Finds the parts that one case needs. It is aligned and measured once, and judged many times."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tracediff
from benchmarks.ablation.parts import Part, numbers_read
from benchmarks.verdicts.table import FULL, TableRow, traces_for
from tracediff.align.aligner import align
from tracediff.baseline import noise_shown_by
from tracediff.config.settings import load_config
from tracediff.errors import TracediffError
from tracediff.judge.judging import judge_measured, measure_pairs
from tracediff.judge.model import Verdict
from tracediff.judge.noise.measured import Experiments, MeasuredNoise
from tracediff.trace.stages import Stage

Outcome = tuple[str, str]
"""A verdict, and the place of the first divergence."""
_GROUPS = 12
_UNDEFINED = "undefined", ""
"""The outcome where a formula cannot do without its number, such as a divisor. It shows nothing."""


@dataclass(frozen=True)
class Comparison:
    """Two traces and the options to compare them with."""

    name: str
    reference: str
    candidate: str
    config: str | None = None
    tol: Sequence[str] = ()
    stages: Sequence[str] = ()
    strict: bool | None = None
    baseline: str | None = None
    is_faulty: bool | None = None
    """None for a test's comparison, whose present outcome is taken to be the right one."""

    @classmethod
    def of_row(cls, row: TableRow) -> "Comparison":
        name = row.case if row.reference == FULL else f"{row.case} from a {row.reference}"
        reference, candidate = map(str, traces_for(row))
        return cls(name, reference, candidate, is_faulty=row.is_faulty)

    @classmethod
    def in_folder(cls, folder: Path) -> list["Comparison"]:
        return [cls(**json.loads(file.read_text())) for file in sorted(folder.glob("*/case.json"))]


def needed_by(case: Comparison, parts: Sequence[Part]) -> Iterator[tuple[Part, Outcome]]:
    """The parts without which a case's outcome is worse, each with that outcome."""
    config = load_config(Path(case.config) if case.config else None, case.tol, case.strict)
    stages, reference = set(map(Stage.parse, case.stages)), tracediff.open(case.reference)
    alignment = align(reference, tracediff.open(case.candidate), config)
    with numbers_read() as in_measuring:
        measured = measure_pairs(alignment, config, stages)

    def outcome(removed: Sequence[Part]) -> Outcome:
        with ExitStack() as stack:
            for part in removed:
                stack.enter_context(part.removed())
            is_stale = any(part.name in in_measuring for part in removed)
            noise = MeasuredNoise.stored_in(alignment.reference)
            try:
                if case.baseline:
                    noise = noise_shown_by(tracediff.open(case.baseline), reference, config, stages)
                pairs = measure_pairs(alignment, config, stages) if is_stale else measured
                judgement = judge_measured(pairs, Experiments(noise))
            except (ArithmeticError, IndexError, ValueError, TracediffError):
                return _UNDEFINED
        places = (f"{x.ruling.entry.stage} {x.reference}" for x in judgement.divergences)
        return judgement.verdict, next(places, "")

    with numbers_read() as in_judging:
        usual = outcome(())
    read = in_measuring | in_judging
    relevant = [part for part in parts if part.name in read or not part.name.isupper()]
    # Neighbours in the table may cancel each other, so they go into different groups.
    for first in range(min(_GROUPS, len(relevant))):
        changed = _those_that_change(relevant[first::_GROUPS], outcome, usual)
        yield from filter(partial(_is_worse, case, usual), changed)


def _those_that_change(
    parts: Sequence[Part], outcome: Callable[[Sequence[Part]], Outcome], usual: Outcome
) -> Iterator[tuple[Part, Outcome]]:
    """By bisection, since most cases need few of the parts."""
    if (found := outcome(parts)) == usual:
        return
    if len(parts) == 1:
        yield parts[0], found
        return
    for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
        yield from _those_that_change(half, outcome, usual)


def _is_worse(case: Comparison, usual: Outcome, change: tuple[Part, Outcome]) -> bool:
    right = {True: Verdict.FAIL, False: Verdict.PASS, None: usual[0]}[case.is_faulty]
    if change[1] == _UNDEFINED:
        return False
    return usual[0] == right or change[1][0] != right

"""Finds the cause and the line of a failing case, by recording it and comparing the traces."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tracediff.capture import api
from tracediff.explain.lines import BlamedLine
from tracediff.kernels.cases import Case
from tracediff.kernels.recording import record_case
from tracediff.kernels.trials import CaseResult, Contest, Ending
from tracediff.pipeline import result_of
from tracediff.report.faults import Explanation
from tracediff.scratch import scratch_folder

_MOST_DIAGNOSED = 3
_TELLING_SIZE = 16
"""A shorter axis shows no pattern."""


class DiagnosedCase(NamedTuple):
    case: Case
    explanation: Explanation
    line: BlamedLine | None
    """The first of the candidate's own that is blamed."""


def diagnosed(contest: Contest, failed: Sequence[CaseResult]) -> DiagnosedCase | None:
    """From the most telling of the cases, which is seldom the first or the smallest."""
    if api.active is not None:
        return None
    wrong = (trial for trial in failed if trial.ending in (Ending.DIFFERS, Ending.NOT_FINITE))
    found = None
    for trial in sorted(wrong, key=_obscurity)[:_MOST_DIAGNOSED]:
        if contest.surely_fails(trial.case) and (explanation := _explained(contest, trial)):
            diagnosis = DiagnosedCase(trial.case, explanation, _own_line(explanation))
            if explanation.cause:
                return diagnosis
            found = found or diagnosis
    return found


def _own_line(explanation: Explanation) -> BlamedLine | None:
    """Not one that asked for the check, which is blamed if no operation of the kernel is seen."""
    asking = {(frame.filename, frame.lineno) for frame in traceback.extract_stack()}
    first = explanation.lines.candidate[:1]
    return next((x for x in first if (x.file, x.line) not in asking), None)


def _obscurity(trial: CaseResult) -> tuple[object, ...]:
    case, error = trial.case, trial.excess.error if trial.excess else 1.0
    short = sum(new < min(old, _TELLING_SIZE) for old, new in case.sizes)
    return bool(case.variation), bool(case.dtype), short, -round(error, 1)


def _explained(contest: Contest, trial: CaseResult) -> Explanation | None:
    with scratch_folder() as folder:
        paths: list[Path] = [folder / "reference", folder / "candidate"]
        for path, runner in zip(paths, (contest.reference, contest.candidate), strict=True):
            with api.record(path):
                record_case(runner, trial.case, "kernel")
        return result_of(paths[0], paths[1:]).worst.first_divergence

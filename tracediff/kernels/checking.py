"""`tracediff.check_kernel`: hunts for a case on which two kernels differ."""

import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from tracediff.capture import api
from tracediff.capture.kernel import unlaunched
from tracediff.capture.launch import name_of
from tracediff.errors import TracediffError
from tracediff.kernels.accuracy import as_floats
from tracediff.kernels.cases import EXAMPLE, Case, Cases, KernelOptions
from tracediff.kernels.diagnosis import diagnosed
from tracediff.kernels.example import Example
from tracediff.kernels.report import KernelReport
from tracediff.kernels.running import BoundKernel, with_buffers
from tracediff.kernels.trials import CaseResult, Contest, Ending
from tracediff.progress import progress

_ENOUGH_FAILURES, _SECONDS_FOR_OTHERS = 24, 30
"""To tell what they share. A failing case costs several times as much as a passing one."""


def check_kernel(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    *example: Any,
    only: str | None = None,
    **options: Unpack[KernelOptions],
) -> KernelReport:
    """Compare two kernels on many cases that are made from the example's arguments.

    Each may be in NumPy, PyTorch, MLX or JAX. `only` runs the one case that a report has named.
    """
    for role, function in (("reference", reference), ("candidate", candidate)):
        if not callable(function):
            raise TracediffError(
                f"the {role} is a {type(function).__name__}, which cannot be called. Write "
                "check_kernel(reference, candidate, *arguments)."
            )
    names = name_of(unlaunched(reference)[0]), name_of(unlaunched(candidate)[0])
    with api.active.paused if api.active else nullcontext():
        own = _reference(reference, Cases(Example.of(unlaunched(reference)[0], example), options))
        try:
            other = BoundKernel.for_example(candidate, own.cases)
        except Exception as error:
            refusal = CaseResult(EXAMPLE, Ending.REFUSED, facts={"error": error})
            return KernelReport(names, own, own, [refusal], refusal)
        contest = _contest(own, other)
        cases = [contest.cases.parsed(only)] if only else _in_turn(contest)
        with progress(f"Checking {names[1]}", len(cases)) as advance:
            for case in cases:
                if len(contest.failed) < _ENOUGH_FAILURES and contest.is_within(
                    _SECONDS_FOR_OTHERS
                ):
                    contest.trial(case)
                advance(1)
        simplest = (trial.case for trial in sorted(contest.failed, key=_intricacy))
        smallest = None
        if first := next(filter(contest.surely_fails, simplest), None):
            smallest = contest.trial(first) if only else contest.shrunk(first)
            if not only:
                contest.try_tiles(smallest.case)
    diagnosis = diagnosed(contest, contest.failed)
    runners = contest.reference, contest.candidate
    return KernelReport(names, *runners, contest.trials, smallest, diagnosis)


def _in_turn(contest: Contest) -> list[Case]:
    """Shuffled after the example, so that a hunt which stops early has seen every kind of case."""
    example, *others = filter(contest.can_show, contest.cases)
    random.Random(contest.cases.seed).shuffle(others)
    return [example, *others]


def _intricacy(trial: CaseResult) -> tuple[object, ...]:
    sizes = math.prod(new for _, new in trial.case.sizes)
    return trial.ending is Ending.IMPRECISE, bool(trial.case.variation), sizes


def _reference(function: Callable[..., Any], cases: Cases) -> BoundKernel:
    try:
        runner = with_buffers(BoundKernel.for_example(function, cases))
        first, second = (runner.run(EXAMPLE, runner.cases.inputs_of(EXAMPLE)) for _ in range(2))
    except TracediffError:
        raise
    except Exception as error:
        raise TracediffError(
            f"the reference raises on the example, so there is nothing to go by: {error!r}"
        ) from error
    if not first.results:
        raise TracediffError("the reference returns no tensor, and writes into no argument.")
    for name, values in first.results.items():
        a, b = as_floats(values), as_floats(second.results[name])
        if a.size and np.isnan(a).all():
            raise TracediffError(f"the reference's {name} is NaN for the example. Give another.")
        if not np.allclose(a, b, 0.05, 0.05 * np.abs(a[np.isfinite(a)]).max(initial=0), True):
            raise TracediffError(
                f"the reference gives another {name} each time. If it draws random numbers or "
                "keeps a state, pass those as an argument."
            )
    return runner


def _contest(own: BoundKernel, other: BoundKernel) -> Contest:
    """Both get float32 for float64 if either framework would narrow it."""
    cases = own.cases
    if not (own.framework.has_float64 and other.framework.has_float64):
        wide = (x for x in cases.example.arguments if x.values.dtype == np.float64)
        changes = {x: {"values": x.values.astype(np.float32)} for x in wide}
        cases = replace(cases, example=cases.example.changed(changes))
    own, other = replace(own, cases=cases), replace(other, cases=cases)
    return Contest(own, other, own.run(EXAMPLE, cases.inputs_of(EXAMPLE)).values)

"""Strings the steps of a comparison together: open, verify, align, judge, report."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from tracediff.align.aligner import align
from tracediff.align.model import Alignment
from tracediff.align.tensors.dumped import with_wrong_dumps
from tracediff.baseline import noise_shown_by
from tracediff.config.settings import Config, load_config
from tracediff.errors import TracediffError
from tracediff.judge.judging import judge
from tracediff.judge.model import Judgement, Verdict
from tracediff.judge.noise.measured import Experiments, MeasuredNoise
from tracediff.judge.pairs import reviewed
from tracediff.measure.verification import verify
from tracediff.peers import judge_peers
from tracediff.report.findings import Findings
from tracediff.report.report import Report
from tracediff.report.result import Result
from tracediff.text import several
from tracediff.trace.free_text import concealed
from tracediff.trace.model import Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.stages import Stage

PathLike = str | os.PathLike[str]
Source = PathLike | Trace


def compare(
    reference: Source,
    *candidates: Source,
    config: PathLike | None = None,
    tol: Iterable[str] = (),
    stages: Iterable[str] = (),
    strict: bool | None = None,
    baseline: Source | None = None,
) -> Report:
    """Compare traces. The arguments mean what the options of `tracediff compare` mean."""
    return Report(result_of(reference, candidates, config, tol, stages, strict, baseline))


def assert_close(
    reference: Source,
    *candidates: Source,
    config: PathLike | None = None,
    tol: Iterable[str] = (),
    stages: Iterable[str] = (),
    strict: bool | None = None,
    baseline: Source | None = None,
) -> None:
    """Raise AssertionError, with the report as its text, unless every candidate agrees."""
    __tracebackhide__ = True
    report = compare(
        reference,
        *candidates,
        config=config,
        tol=tol,
        stages=stages,
        strict=strict,
        baseline=baseline,
    )
    if not report.passed:
        raise AssertionError(str(report))


def result_of(
    reference: Source,
    candidates: Sequence[Source],
    config: PathLike | None = None,
    tol: Iterable[str] = (),
    stages: Iterable[str] = (),
    strict: bool | None = None,
    baseline: Source | None = None,
    shown: Experiments | None = None,
) -> Result:
    if not candidates:
        raise TracediffError("there is nothing to compare. Give a candidate after the reference.")
    settings = load_config(None if config is None else Path(config), tol, strict)
    selected = {Stage.parse(stage) for stage in several(stages)}
    ref, *cand = _opened([reference, *candidates, *([] if baseline is None else [baseline])])
    given = None if baseline is None else noise_shown_by(cand.pop(), ref, settings, selected)
    alignments = [align(ref, candidate, settings) for candidate in cand]
    noise = given or MeasuredNoise.stored_in(alignments[0].reference)
    experiments = replace(shown or Experiments(), noise=noise)
    judgements = [_judged(alignment, settings, selected, experiments) for alignment in alignments]
    alignments = [judgement.alignment for judgement in judgements]
    return Result(
        list(map(Findings, judgements)),
        {
            (i, j): Findings(judge_peers(one, other, settings, selected, noise))
            for (i, one), (j, other) in combinations(enumerate(alignments, start=1), 2)
        },
    )


def _judged(
    alignment: Alignment, config: Config, stages: set[Stage], shown: Experiments
) -> Judgement:
    """A dump that does not pass is judged again, with the tensors that may be its wrong ones."""
    first = judge(alignment, config, stages, shown)
    if first.verdict is Verdict.PASS or not alignment.candidate.dumped_at:
        return first
    fuller = with_wrong_dumps(alignment, [r.pair for r in first.rulings if r.status.agrees])
    return judge(fuller, config, stages, shown) if fuller else first


def aligned(reference: Source, candidate: Source, config: Config) -> Alignment:
    """The pairs that ought to agree, as the judge would take them."""
    ref, cand = _opened([reference, candidate])
    return reviewed(align(ref, cand, config))[0]


def _opened(sources: Sequence[Source]) -> list[Trace]:
    """Each trace is opened and checked once, however often it is named."""
    for source in sources:
        if not isinstance(source, Trace | str | os.PathLike):
            raise TracediffError(
                f"a trace is given by its path, not as a {type(source).__name__}. Several "
                "candidates are separate arguments, and arrays must be recorded or saved first."
            )
    keys = [source if isinstance(source, Trace) else os.fspath(source) for source in sources]
    traces = {
        x: concealed(x if isinstance(x, Trace) else open_trace(x)) for x in dict.fromkeys(keys)
    }
    # Every tensor, paired or not: a damaged trace must never pass.
    verify(entry for trace in traces.values() for entry in trace.stored)
    return [traces[key] for key in keys]

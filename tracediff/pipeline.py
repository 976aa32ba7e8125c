"""Strings the steps of a comparison together: open, verify, align, judge, report."""

import os
from collections.abc import Iterable
from pathlib import Path

from tracediff.align.aligner import align
from tracediff.align.model import Alignment
from tracediff.config.settings import Config, load_config
from tracediff.judge.baseline import Baseline
from tracediff.judge.model import Judgement
from tracediff.judge.verdict import judge
from tracediff.progress import progress
from tracediff.report.report import Report
from tracediff.trace.model import Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.stages import Stage

PathLike = str | os.PathLike[str]


def compare(
    reference: PathLike | Trace,
    candidate: PathLike | Trace,
    *,
    config: PathLike | None = None,
    tol: Iterable[str] = (),
    stages: Iterable[str] = (),
    strict: bool | None = None,
    baseline: PathLike | Trace | None = None,
) -> Report:
    """Compare two traces. The arguments mean what the options of `tracediff compare` mean."""
    return Report(judged(reference, candidate, config, tol, stages, strict, baseline))


def assert_close(
    reference: PathLike | Trace,
    candidate: PathLike | Trace,
    *,
    config: PathLike | None = None,
    tol: Iterable[str] = (),
    stages: Iterable[str] = (),
    strict: bool | None = None,
    baseline: PathLike | Trace | None = None,
) -> None:
    """Raise AssertionError, with the report as its text, unless the traces agree."""
    __tracebackhide__ = True
    report = Report(judged(reference, candidate, config, tol, stages, strict, baseline))
    if not report.passed:
        raise AssertionError(str(report))


def judged(
    reference: PathLike | Trace,
    candidate: PathLike | Trace,
    config: PathLike | None = None,
    tol: Iterable[str] = (),
    stages: Iterable[str] = (),
    strict: bool | None = None,
    baseline: PathLike | Trace | None = None,
) -> Judgement:
    settings = load_config(None if config is None else Path(config), _several(tol), strict)
    selected = {Stage.parse(stage) for stage in _several(stages)}
    calibration = Baseline()
    if baseline is not None:
        # It is the reference's own code, so the rules for the candidate's names do not apply.
        plain = Config(stages=settings.stages, mask=settings.mask, strict=False)
        calibration = Baseline.of(
            judge(aligned(reference, baseline, plain), plain, selected, calibration)
        )
    return judge(aligned(reference, candidate, settings), settings, selected, calibration)


def aligned(reference: PathLike | Trace, candidate: PathLike | Trace, config: Config) -> Alignment:
    traces = [x if isinstance(x, Trace) else open_trace(x) for x in (reference, candidate)]
    _verify(traces)
    return align(traces[0], traces[1], config)


def _verify(traces: Iterable[Trace]) -> None:
    """Every tensor, paired or not: a damaged trace must never pass."""
    stored = {(t.path, e.checksum or e.id): e for t in traces for e in t if e.data is not None}
    with progress("Checking", sum(entry.size for entry in stored.values())) as advance:
        for entry in stored.values():
            assert entry.data is not None
            entry.data.verify()
            advance(entry.size)


def _several(values: Iterable[str]) -> Iterable[str]:
    return [values] if isinstance(values, str) else values

"""The steps of a check, each of which says what it is doing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tracediff.check.settling import (
    needs_following,
    needs_replay,
    obstacle_to_replay,
    runs_in_few_bits,
    settles,
)
from tracediff.errors import TracediffError
from tracediff.judge.model import Verdict
from tracediff.replay import passes, processes
from tracediff.replay.mode import Mode
from tracediff.report.content.summary import headline
from tracediff.report.figures.predictions import differs_in_quantization
from tracediff.report.result import Result
from tracediff.runs.runner import STDERR, Program, Runner
from tracediff.streams import warn
from tracediff.trace.destination import move_in
from tracediff.trace.journal import journals
from tracediff.trace.model import Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.stages import Stage

TRACES = _REFERENCE, _CANDIDATE, _UPCAST, _REPLAY = (
    "reference",
    "candidate",
    "reference-float32",
    "replay",
)


@contextmanager
def runner_for(folder: Path, *, sandboxes: bool) -> Iterator[Runner]:
    """A runner whose traces no other check sees. At the end they replace those in `folder`."""
    with Runner.beside(folder, sandboxes=sandboxes) as runner:
        try:
            yield runner
        except TracediffError:  # What was recorded may show why a program failed.
            _keep_traces(runner, folder)
            raise
        _keep_traces(runner, folder)


def _keep_traces(runner: Runner, folder: Path) -> None:
    if any(journals(runner.traces / name) for name in TRACES):
        move_in({folder / name: runner.traces / name for name in TRACES}, force=True)


@dataclass(frozen=True)
class Checker:
    runner: Runner
    reference: Program
    candidate: Program
    folder: Path
    """Where the traces will be once the check has ended, and so where its report says they are."""
    record_options: Sequence[str]
    config: Path | None
    compare: Callable[..., Result]
    """It takes two traces, and any options that are to differ from the user's."""
    replays: bool
    isolates: bool
    """Whether activations are judged. If not, isolation would hide their faults."""
    is_narrowed: bool
    """Whether only some modules are recorded, which a replay of the reference would not heed."""

    def result(self) -> Result:
        self._record(self.reference, _REFERENCE)
        self._record(self.candidate, _CANDIDATE)
        free = self.compare(self._trace(_REFERENCE), self._trace(_CANDIDATE))
        if not (self.replays and needs_replay(judgement := free.worst.judgement)):
            return free
        try:
            if self.isolates and needs_following(judgement):
                return self._followed(free)
            return self._settled(free)
        except _UnsettledError as reason:
            warn(f"{reason}, so the report is that of the first runs")
            return Result([replace(free.worst, replay_failure=str(reason))])

    def _record(self, program: Program, name: str) -> None:
        warn(f"recording the {name}")
        places = f"--output={self.runner.traces / name}", f"--shown-as={self.folder / name}"
        if status := self.runner.run(program, "record", *places, *self.record_options):
            raise TracediffError(f"the {name} ended with status {status}, so nothing was compared.")

    def _trace(self, name: str) -> Trace:
        return replace(open_trace(self.runner.traces / name), path=str(self.folder / name))

    def _followed(self, free: Result) -> Result:
        warn(f"{free.verdict.upper()} so far: {headline(free.worst)}")
        warn("quantisation hides faults, so replaying the reference on the candidate's values")
        replay = self._replay(self.reference, _CANDIDATE, _REPLAY, isolate=True)
        # These two say what the reference is, and here the sides have changed places.
        replayed = self.compare(self._trace(_CANDIDATE), replay, strict=None, baseline=None)
        _check_same_start(replayed)
        if replayed.verdict is not Verdict.FAIL:
            return _confirmed(free, replayed)
        warn("the replay finds a fault. In its report, the quantised model is the reference")
        return replayed

    def _settled(self, free: Result) -> Result:
        judgement, source = free.worst.judgement, _REFERENCE
        if obstacle := obstacle_to_replay(
            judgement.alignment.reference, judgement.alignment.candidate
        ):
            raise _UnsettledError(f"no replay is possible: {obstacle}")
        warn(f"{free.verdict.upper()} so far: {headline(free.worst)}")
        if runs_in_few_bits(judgement.alignment.reference) and not self.is_narrowed:
            warn("rounding hides small faults, so replaying the reference in float32")
            self._replay(self.reference, _REFERENCE, source := _UPCAST)
        warn("replaying the candidate in float32, with the reference's inputs")
        replay = self._replay(self.candidate, source, _REPLAY, isolate=self.isolates)
        replayed = self.compare(self._trace(source), replay)
        _check_same_start(replayed)
        if not settles(judgement, replayed.worst.judgement):
            raise _UnsettledError(f"the replay settles nothing ({headline(replayed.worst)})")
        are_both_passes = free.verdict is replayed.verdict
        if are_both_passes and self.isolates and differs_in_quantization(judgement):
            return _confirmed(free, replayed)
        return replayed

    def _replay(self, program: Program, source: str, name: str, *, isolate: bool = False) -> Trace:
        is_candidate, traces = program is self.candidate, self.runner.traces
        config = self.config.absolute() if self.config and is_candidate else None
        mode = Mode(upcast=True, isolate=isolate)
        final = passes.Pass(traces / source, traces / name, mode, config, self.folder / name)
        try:
            passes.check(final)
            processes.replay(self.runner, program, final, STDERR)
        except (TracediffError, OSError, processes.RerunError) as error:
            side = _CANDIDATE if is_candidate else _REFERENCE
            why = str(error).rstrip(".").replace(str(traces), str(self.folder))
            raise _UnsettledError(f"the {side} did not run in the replay ({why})") from None
        return self._trace(name)


class _UnsettledError(Exception):
    """Why a replay tells no more than the first runs."""


def _check_same_start(replayed: Result) -> None:
    """The first weights agreed in the plain runs, so a difference in them is the rerun's own.

    It comes of weights that are drawn without a seed, or resumed from a file that has changed.
    """
    first = replayed.worst.first_divergence
    if first is not None and (first.stage, first.step) == (Stage.PARAMETERS, 0):
        raise _UnsettledError("a program began with other weights when it was run again")


def _confirmed(free: Result, replayed: Result) -> Result:
    """The first report stays, since it also says what the quantisation costs."""
    if replayed.verdict is not Verdict.PASS:
        raise _UnsettledError(f"the replay settles nothing ({headline(replayed.worst)})")
    return Result([replace(free.worst, is_confirmed=True)])

"""The steps of a check, each of which says what it is doing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tracediff.check.programs import Command
from tracediff.check.settling import (
    needs_following,
    needs_replay,
    obstacle_to_replay,
    runs_in_few_bits,
    settles,
)
from tracediff.errors import TracediffError
from tracediff.judge.model import Verdict
from tracediff.report.content.summary import headline
from tracediff.report.figures.predictions import differs_in_quantization
from tracediff.report.result import Result
from tracediff.streams import warn
from tracediff.trace.journal import journals
from tracediff.trace.own_files import remove_if_empty, remove_trace

_TRACES = ("reference", "candidate", "reference-float32", "replay")


@dataclass(frozen=True)
class Checker:
    reference: Command
    candidate: Command
    folder: Path
    record_options: Sequence[str]
    replay_options: Sequence[str]
    compare: Callable[..., Result]
    """It takes two traces, and any options that are to differ from the user's."""
    replays: bool
    isolates: bool
    """Whether activations are judged. If not, isolation would hide their faults."""
    is_narrowed: bool
    """Whether only some modules are recorded, which a replay of the reference would not heed."""

    @property
    def traces(self) -> list[Path]:
        return [self.folder / name for name in _TRACES]

    def earlier_traces(self) -> list[Path]:
        return list(filter(journals, self.traces))

    def result(self) -> Result:
        ours, theirs, *replays = self.traces
        for program, trace in ((self.reference, ours), (self.candidate, theirs)):
            warn(f"recording the {trace.name}")
            if status := program.run("record", "--force", "-o", trace, *self.record_options):
                raise TracediffError(
                    f"the {trace.name} ended with status {status}, so nothing was compared."
                )
        for stale in set(replays) & set(self.earlier_traces()):
            remove_trace(stale)
            remove_if_empty(stale)
        free = self.compare(ours, theirs)
        if not (self.replays and needs_replay(judgement := free.worst.judgement)):
            return free
        try:
            if self.isolates and needs_following(judgement):
                return self._followed(free)
            return self._settled(free)
        except _UnsettledError as reason:
            warn(f"{reason}, so the report is that of the first runs")
            return free

    def _followed(self, free: Result) -> Result:
        _, theirs, _, replay = self.traces
        warn(f"{free.verdict.upper()} so far: {headline(free.worst)}")
        warn("quantisation hides faults, so replaying the reference on the candidate's values")
        _replay("reference", self.reference, theirs, replay, "--isolate")
        # These two say what the reference is, and here the sides have changed places.
        replayed = self.compare(theirs, replay, strict=None, baseline=None)
        if replayed.verdict is not Verdict.FAIL:
            return _confirmed(free, replayed)
        warn("the replay finds a fault. In its report, the quantised model is the reference")
        return replayed

    def _settled(self, free: Result) -> Result:
        ours, _, upcast, replay = self.traces
        judgement = free.worst.judgement
        if obstacle := obstacle_to_replay(
            judgement.alignment.reference, judgement.alignment.candidate
        ):
            warn(f"rounding hides small faults, and no replay can show them: {obstacle}")
            return free
        warn(f"{free.verdict.upper()} so far: {headline(free.worst)}")
        if runs_in_few_bits(judgement.alignment.reference) and not self.is_narrowed:
            warn("rounding hides small faults, so replaying the reference in float32")
            _replay("reference", self.reference, ours, upcast)
            ours = upcast
        warn("replaying the candidate in float32, with the reference's inputs")
        options = *["--isolate"] * self.isolates, *self.replay_options
        _replay("candidate", self.candidate, ours, replay, *options)
        replayed = self.compare(ours, replay)
        if not settles(judgement, replayed.worst.judgement):
            raise _UnsettledError(f"the replay settles nothing ({headline(replayed.worst)})")
        are_both_passes = free.verdict is replayed.verdict
        if are_both_passes and self.isolates and differs_in_quantization(judgement):
            return _confirmed(free, replayed)
        return replayed


class _UnsettledError(Exception):
    """Why a replay tells no more than the first runs."""


def _replay(side: str, program: Command, source: Path, output: Path, *options: str) -> None:
    if program.run("replay", source, "--upcast", *options, "-o", output):
        raise _UnsettledError(f"the {side} did not run in the replay")


def _confirmed(free: Result, replayed: Result) -> Result:
    """The first report stays, since it also says what the quantisation costs."""
    if replayed.verdict is not Verdict.PASS:
        raise _UnsettledError(f"the replay settles nothing ({headline(replayed.worst)})")
    return Result([replace(free.worst, is_confirmed=True)])

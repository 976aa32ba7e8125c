"""The steps of a check, each of which says what it is doing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tracediff.align.model import UnpairedKind
from tracediff.align.side import Side, module_key, owner_of
from tracediff.capture.options import Options
from tracediff.check import accuracy, experiments
from tracediff.check.planning import (
    needs_following,
    needs_noise,
    needs_replay,
    needs_text_test,
    obstacle_to_replay,
    precision_of,
)
from tracediff.check.shaking import NeutralWeights
from tracediff.errors import TracediffError
from tracediff.explain.unloaded import interchangeable
from tracediff.judge.model import Check, Judgement, Verdict
from tracediff.judge.noise.measured import Experiments, ValueKey, value_key
from tracediff.judge.noise.precision import coarsest_eps, is_low
from tracediff.replay import passes, processes
from tracediff.replay.descent import DescentTest
from tracediff.replay.mode import Mode
from tracediff.replay.noise import add_noise
from tracediff.report.content.summary import headline
from tracediff.report.findings import Experiment, ExperimentName, Findings
from tracediff.runs.runner import STDERR, Program, Runner
from tracediff.streams import warn
from tracediff.text import listed
from tracediff.trace.destination import move_in
from tracediff.trace.journal import journals
from tracediff.trace.model import Role, Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.stages import Stage

_SIDES = _REFERENCE, _CANDIDATE = "reference", "candidate"
_UPCAST, _REPLAY = "reference-float32", "replay"
_SHAKEN = "reference-shaken", "candidate-shaken"
TRACES = (*_SIDES, _UPCAST, _REPLAY, *_SHAKEN)


@contextmanager
def runner_for(folder: Path, names: Sequence[str], *, sandboxes: bool) -> Iterator[Runner]:
    """A runner whose traces no other check sees. At the end they replace these in `folder`."""
    with Runner.beside(folder, sandboxes=sandboxes) as runner:
        try:
            yield runner
        except TracediffError:  # What was recorded may show why a program failed.
            _keep_traces(runner, folder, names)
            raise
        _keep_traces(runner, folder, names)


def _keep_traces(runner: Runner, folder: Path, names: Sequence[str]) -> None:
    if any(journals(runner.traces / name) for name in names):
        move_in({folder / name: runner.traces / name for name in names}, force=True)


@dataclass(frozen=True)
class Checker:
    runner: Runner
    reference: Program | Trace
    """A trace is only read, so no experiment can run on that side."""
    candidate: Program
    folder: Path
    """Where the traces will be once the check has ended, and so where its report says they are."""
    recorded: Options
    record_options: Sequence[str]
    """The same as words of a command."""
    config: Path | None
    compare: Callable[..., Findings]
    """It takes two traces, and any options that are to differ from the user's."""
    reruns: bool
    """Whether the programs may be run again."""
    isolates: bool
    """Whether activations are judged. If not, isolation would hide their faults."""
    _log: list[Experiment] = field(default_factory=list)

    def findings(self) -> Findings:
        if isinstance(self.reference, Program) and (status := self._record(_REFERENCE)):
            raise _nothing_compared(_REFERENCE, status)
        if status := self._record(_CANDIDATE):
            return self._up_to_crash(status)
        found = self._compared(_REFERENCE, _CANDIDATE)
        if found.unfinished:
            return found
        if self.reruns and found.unloaded:
            return self._with_weights_given(found)
        needs = needs_text_test(found) or needs_replay(found.judgement) or needs_noise(found)
        first = found
        if self.reruns and needs:
            self._go_on_from(first)
            found = self._settled(first)
        if found.verdict is Verdict.PASS:
            found = self._failure_when_shaken(first) or found
        return replace(found, experiments=self._log)

    def _up_to_crash(self, status: int) -> Findings:
        path = self.runner.traces / _CANDIDATE
        trace = open_trace(path) if journals(path) else None
        if trace is None or trace.complete or not trace.calls:
            raise _nothing_compared(_CANDIDATE, status)
        warn(f"the candidate ended with status {status}, so it is compared as far as it got")
        return self._compared(_REFERENCE, _CANDIDATE)

    def _with_weights_given(self, first: Findings) -> Findings:
        """The first findings, with what the logic is like once the weights are the reference's."""
        try:
            if obstacle := obstacle_to_replay(*first.judgement.alignment.traces):
                raise _UnsettledError(obstacle)
            warn("some weights are not loaded, so replaying the candidate with the reference's")
            upcast = is_low(coarsest_eps(first.judgement.alignment.candidate))
            self._replay(_CANDIDATE, _REFERENCE, _REPLAY, Mode(weights=True, upcast=upcast))
            found = self._compared(_REFERENCE, _REPLAY)
            if found.faults and (lone := _lone_parameters(found.judgement)):
                raise _UnsettledError(f"none of the reference's weights is known to be {lone}")
            if found.faults and (guessed := _guessed_at_fault(first, found.judgement)):
                raise _UnsettledError(f"nothing shows which is which of {guessed}. Load those")
            self._log.append(experiments.of_given_weights(found))
        except _UnsettledError as reason:
            self._could_not_run("weights", f"the logic was not checked: {reason}")
        return replace(first, experiments=self._log)

    def _go_on_from(self, first: Findings) -> None:
        if not self._has_run("first runs"):
            warn(f"{first.verdict.upper()} so far: {headline(first)}")
            self._log.append(experiments.of_first_runs(first))

    def _failure_when_shaken(self, first: Findings) -> Findings | None:
        """With other values in the ones and zeros that the candidate does not read."""
        judgement = first.judgement
        neutral = NeutralWeights.of(judgement.alignment)
        unread = [pair.reference.entry for pair in neutral.unread]
        found = None
        if unread:
            try:
                found = self._shaken(first, neutral)
                self._log.append(experiments.of_shaking(found, unread))
            except _UnsettledError as reason:
                self._could_not_run("weights", experiments.why_not_shaken(unread, str(reason)))
        if neutral.lacking:
            why = "the candidate has no such weight to give other values"
            self._could_not_run("weights", experiments.why_not_shaken(neutral.lacking, why))
        return found if found and found.verdict is Verdict.FAIL else None

    def _shaken(self, first: Findings, neutral: NeutralWeights) -> Findings:
        obstacle = obstacle_to_replay(*first.judgement.alignment.traces)
        if obstacle or not self.reruns:
            raise _UnsettledError(obstacle or "--no-replay was given")
        self._go_on_from(first)
        warn("ones and zeros hide a dropped term, so replaying both sides with other weights")
        mode = Mode(upcast=is_low(precision_of(first.judgement)))
        for side, name, feeds in zip(_SIDES, _SHAKEN, neutral.shaken(), strict=True):
            self._replay(side, side, name, mode, shaken=feeds)
        found = self._compared(*_SHAKEN, baseline=None)
        _check_same_start(found)
        return found

    def _settled(self, found: Findings) -> Findings:
        """The findings of a replay that shows a fault. Or else of the first runs, judged anew."""
        anew = partial(self._compared, _REFERENCE, _CANDIDATE)
        found = self._with_text_tested(found, _REFERENCE, anew)
        is_followed = self.isolates and needs_following(found.judgement)
        needs = needs_replay(found.judgement)
        replayed = self._replayed(found.judgement, is_followed=is_followed) if needs else None
        if replayed and replayed.verdict is Verdict.FAIL:
            return replayed
        right = _right_in_float32(replayed.judgement, is_followed) if replayed else set()
        inaccurate = self._inaccurate(found.judgement) if replayed else {}
        anew = partial(anew, shown=Experiments(replayed=right, inaccurate=inaccurate))
        if inaccurate:
            self._log.append(experiments.of_accuracy(found := anew()))
            return found
        if (right and found.verdict is not Verdict.PASS) or self._has_run("noise"):
            found = anew()
        return self._with_noise(found, precision_of(found.judgement), anew)

    def _replayed(self, first: Judgement, *, is_followed: bool) -> Findings | None:
        """The comparison with a replay. None if there can be none."""
        try:
            found = self._followed() if is_followed else self._upcast(first)
            _check_same_start(found)
        except _UnsettledError as reason:
            self._could_not_run("replay", f"rounding could hide a small fault, and {reason}")
            return None
        self._log.append(experiments.of_replay(found, is_followed=is_followed))
        return found

    def _inaccurate(self, first: Judgement) -> Mapping[ValueKey, Check]:
        if not (accuracy.has_half_kernels(first) and journals(self.runner.traces / _UPCAST)):
            return {}
        sides = (self._compared(_UPCAST, x, baseline=None) for x in (_REFERENCE, _CANDIDATE))
        return accuracy.inaccurate(*(side.judgement for side in sides))

    def _followed(self) -> Findings:
        warn("quantisation hides faults, so replaying the reference on the candidate's values")
        self._replay(_REFERENCE, _CANDIDATE, _REPLAY, Mode(isolate=True, upcast=True))
        # These two say what the reference is, and here the sides have changed places.
        found = self._compared(_CANDIDATE, _REPLAY, strict=None, baseline=None)
        if found.verdict is Verdict.FAIL:
            warn("the replay finds a fault. In its report, the quantised model is the reference")
        return found

    def _upcast(self, first: Judgement) -> Findings:
        reference, candidate = first.alignment.traces
        if obstacle := obstacle_to_replay(reference, candidate):
            raise _UnsettledError(f"no replay is possible: {obstacle}")
        source = _REFERENCE
        if is_low(coarsest_eps(reference)):
            warn("rounding hides small faults, so replaying the reference in float32")
            self._replay(_REFERENCE, _REFERENCE, _UPCAST, Mode(upcast=True))
            source = _UPCAST
        warn("replaying the candidate in float32, with the reference's inputs")
        self._replay(_CANDIDATE, source, _REPLAY, Mode(isolate=self.isolates, upcast=True))
        anew = partial(self._compared, source, _REPLAY, baseline=None)
        found = self._with_text_tested(anew(), source, anew)
        return self._with_noise(found, precision_of(first), anew) if source == _REFERENCE else found

    def _with_noise(self, found: Findings, eps: float, anew: Callable[[], Findings]) -> Findings:
        """Measured once, if it is needed, for candidates whose precision is `eps` or finer."""
        if self._has_run("noise") or not needs_noise(found):
            return found
        try:
            add_noise(
                self.runner, self._program(_REFERENCE), self._path(_REFERENCE), self.recorded, eps
            )
        except (TracediffError, OSError) as error:
            self._could_not_run("noise", f"it was not measured: {self._shown(error)}")
            return found
        self._log.append(experiments.of_noise(found := anew()))
        return found

    def _with_text_tested(
        self, found: Findings, source: str, anew: Callable[[], Findings]
    ) -> Findings:
        if not needs_text_test(found) or any(x.name == "text" and not x.verdict for x in self._log):
            return found
        slots = {entry.slot for entry in found.unproven}
        try:
            self._descent_test.settle(slots, self.runner.traces / source)
        except (TracediffError, OSError) as error:
            self._could_not_run("text", f"what differs was not tested: {self._shown(error)}")
            return found
        self._log.append(experiments.of_text(found := anew(), slots))
        return found

    @cached_property
    def _descent_test(self) -> DescentTest:
        return DescentTest(
            self.runner, self._program(_REFERENCE), self._path(_REFERENCE), self.recorded
        )

    def _program(self, side: str) -> Program:
        program = self.reference if side == _REFERENCE else self.candidate
        if not isinstance(program, Program):
            raise TracediffError("the reference was given as a trace, and must run again for that")
        return program

    def _path(self, name: str) -> Path:
        is_given = name == _REFERENCE and isinstance(self.reference, Trace)
        return Path(self._trace(name).path) if is_given else self.runner.traces / name

    def _trace(self, name: str) -> Trace:
        if name == _REFERENCE and isinstance(self.reference, Trace):
            return self.reference
        return replace(open_trace(self.runner.traces / name), path=str(self.folder / name))

    def _has_run(self, experiment: str) -> bool:
        return any(done.name == experiment for done in self._log)

    def _record(self, side: str) -> int:
        """Returns the program's exit status."""
        warn(f"recording the {side}")
        places = f"--output={self.runner.traces / side}", f"--shown-as={self.folder / side}"
        return self.runner.run(self._program(side), "record", *places, *self.record_options)

    def _replay(self, side: str, source: str, name: str, mode: Mode, **more: Any) -> None:
        traces = self.runner.traces
        is_own = side == source
        final = passes.Pass(
            self._path(source),
            traces / name,
            mode,
            config=self.config.absolute() if self.config and side == _CANDIDATE else None,
            shown_as=self.folder / name,
            # The plain run shows which tensor is which, unless it left some out.
            dry_run=self._path(side) if is_own or not self.recorded.is_narrowed else None,
            recorded=self.recorded if is_own else None,
            **more,
        )
        try:
            passes.check(final)
            processes.replay(self.runner, self._program(side), final, STDERR)
        except (TracediffError, OSError, processes.RerunError) as error:
            why = self._shown(error)
            raise _UnsettledError(f"the {side} did not run in the replay ({why})") from None

    def _compared(self, reference: str, candidate: str, **changes: object) -> Findings:
        return self.compare(self._trace(reference), self._trace(candidate), **changes)

    def _could_not_run(self, name: ExperimentName, why: str) -> None:
        warn(f"{name}: {why}")
        self._log.append(Experiment(name, None, why))

    def _shown(self, error: Exception) -> str:
        """An error's text, with the traces where the user will find them."""
        return str(error).rstrip(".").replace(str(self.runner.traces), str(self.folder))


class _UnsettledError(Exception):
    """Why a replay tells no more than the first runs."""


def _nothing_compared(side: str, status: int) -> TracediffError:
    return TracediffError(f"the {side} ended with status {status}, so nothing was compared.")


def _lone_parameters(judgement: Judgement) -> str:
    """The names of the candidate's that have no partner, and so kept their own values."""
    lone = (item for item in judgement.unpaired if item.side == _CANDIDATE)
    own = (x.entry for x in lone if x.kind is not UnpairedKind.TIED and not x.entry.absent)
    return listed(dict.fromkeys(entry.name for entry in own if entry.role is Role.PARAMETER))


def _guessed_at_fault(first: Findings, replayed: Judgement) -> str:
    """The names of weights that, given in the wrong order, could cause a replay's first fault."""
    reference, calls = Side(first.judgement.alignment.reference), replayed.divergences[0].calls
    within = {module_key(call) for call in reference.subtree(calls[:1] if calls else ())}
    groups = interchangeable(first.unloaded, reference)
    pairs = next((x for x in groups if owner_of(x[0].reference.entry) in within), ())
    return listed(dict.fromkeys(pair.candidate.entry.name for pair in pairs))


def _right_in_float32(replayed: Judgement, is_followed: bool) -> set[ValueKey]:
    """The reference's values that a replay vouches for. Its inputs are fed unseen, so not those."""
    if replayed.verdict is not Verdict.PASS:
        return set()
    keys = {ruling: value_key(ruling.pair.entries[is_followed]) for ruling in replayed.rulings}
    unproven = (r for r in keys if is_low(r.eps) or r.entry.stage is Stage.INPUTS)
    return set(keys.values()) - {keys[ruling] for ruling in unproven}


def _check_same_start(replayed: Findings) -> None:
    """The first weights agreed in the plain runs, so a difference in them is the rerun's own.

    It comes of weights that are drawn without a seed, or resumed from a file that has changed.
    """
    first = replayed.first_divergence
    if first is not None and (first.stage, first.step) == (Stage.PARAMETERS, 0):
        raise _UnsettledError("a program began with other weights when it was run again")

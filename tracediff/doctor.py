"""Records and compares small models on every device that a recorder finds."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

from tracediff.capture.api import record
from tracediff.capture.checkup import DeviceCheck
from tracediff.capture.recorder import Recorder, installed_recorders
from tracediff.explain.wording import check_text
from tracediff.grouping import grouped
from tracediff.judge.model import Status, Verdict
from tracediff.pipeline import result_of
from tracediff.report.content.summary import headline
from tracediff.report.findings import Findings
from tracediff.trace.stages import Stage

_STAGES = [stage for stage in Stage if stage is not Stage.RESULTS]
_SHOWN = (Stage.ACTIVATIONS, Stage.LOSS, Stage.GRADIENTS, Stage.UPDATES)


@dataclass(frozen=True)
class CheckupRow:
    recorder: str
    device: str
    verdict: Verdict | None
    """None for a note, or if there was nothing to run."""
    text: str
    is_note: bool = False


def outcomes() -> Iterator[CheckupRow]:
    """Each framework gets a process of its own, so that a broken driver ends only its check."""
    for name, recorder in installed_recorders().items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            try:
                yield from process.submit(_outcomes_of, name, recorder).result()
            except BrokenProcessPool:
                yield CheckupRow(name, "", Verdict.FAIL, "the framework crashed")


def _outcomes_of(name: str, recorder: Recorder) -> list[CheckupRow]:
    if recorder.checks is None:
        return [CheckupRow(name, "", None, "this recorder has no check", is_note=True)]
    try:
        checks: list[DeviceCheck] = list(resolve_name(recorder.checks)())
    except ModuleNotFoundError as error:
        return [CheckupRow(name, "", None, f"no {error.name}: {recorder.how_to_install}")]
    except Exception as error:
        return [CheckupRow(name, "", Verdict.FAIL, _in_one_line(error))]
    # Like devices differ only in their numbers, and one of each kind is trained on.
    firsts = {check.device.partition(":")[0]: check.device for check in reversed(checks)}
    chosen = (check for check in checks if not check.model or check.device in firsts.values())
    by_device = grouped(chosen, lambda check: check.device)
    with TemporaryDirectory() as folder:
        recordings = _Recordings(Path(folder))
        return [x for own in by_device.values() for x in _of_device(name, own, recordings)]


class _Recordings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[object, Path] = {}
        self._numbers = count()

    def compared(self, check: DeviceCheck) -> Findings:
        # NumPy's tensors have only names, and a weight has that of its gradient.
        stages = [x for x in _STAGES if check.model or x is not Stage.PARAMETERS]
        for run in (run for run in (check.reference, check.run) if run not in self._paths):
            with record(path := self._folder / str(next(self._numbers)), stages=stages):
                run()
            self._paths[run] = path
        return result_of(self._paths[check.reference], [self._paths[check.run]]).worst


def _of_device(
    name: str, checks: Sequence[DeviceCheck], recordings: _Recordings
) -> Iterator[CheckupRow]:
    notes: dict[str, None] = {}
    for check in checks:
        try:
            findings = recordings.compared(check)
        except Exception as error:
            yield CheckupRow(
                name, check.device, Verdict.FAIL, _labelled(check, _in_one_line(error))
            )
            continue
        notes |= dict.fromkeys(findings.judgement.alignment.candidate.notes)
        verdict, text = _of_fault(findings) if check.fault else _of_correct(name, check, findings)
        yield CheckupRow(name, check.device, verdict, _labelled(check, text))
    yield from (CheckupRow(name, checks[0].device, None, note, is_note=True) for note in notes)


def _of_correct(name: str, check: DeviceCheck, findings: Findings) -> tuple[Verdict, str]:
    judgement = findings.judgement
    if findings.verdict is not Verdict.PASS:
        reasons = (f": {check_text(fault.ruling.check)}" for fault in judgement.divergences)
        return findings.verdict, headline(findings) + next(reasons, "")
    if not check.model:
        version = judgement.alignment.candidate.environment.get(name, "")
        error_size = max(ruling.measurement.relative_error for ruling in judgement.rulings)
        return Verdict.PASS, f"{name} {version} agrees with NumPy to {error_size:.0e}"
    passed = grouped(
        (r for r in judgement.rulings if r.status is Status.PASS), lambda r: r.entry.stage
    )
    used = {stage: max(r.check.share for r in passed[stage]) for stage in _SHOWN if stage in passed}
    return Verdict.PASS, "uses " + ", ".join(f"{x:.0%} in {stage}" for stage, x in used.items())


def _of_fault(findings: Findings) -> tuple[Verdict, str]:
    first = findings.first_divergence
    if findings.verdict is not Verdict.FAIL or first is None:
        return Verdict.FAIL, "missed"
    return Verdict.PASS, f"caught in {first.reference} ({first.stage})"


def _labelled(check: DeviceCheck, text: str) -> str:
    return ": ".join(filter(None, (check.fault or check.model, text)))


def _in_one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"

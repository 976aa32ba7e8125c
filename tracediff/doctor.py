"""Records and compares something tiny on every device that a recorder finds."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

from tracediff.capture.api import record
from tracediff.capture.checkup import DeviceCheck
from tracediff.capture.recorder import Recorder, installed_recorders
from tracediff.judge.model import Verdict
from tracediff.pipeline import result_of
from tracediff.report.content.summary import headline
from tracediff.trace.stages import Stage

# A weight has the name of its gradient, and the reference's tensors have only names.
_STAGES = [stage for stage in Stage if stage not in (Stage.PARAMETERS, Stage.RESULTS)]


@dataclass(frozen=True)
class Outcome:
    recorder: str
    device: str
    verdict: Verdict | None
    """None if there was nothing to run."""
    text: str


def outcomes() -> Iterator[Outcome]:
    """Each framework gets a process of its own, so that a broken driver ends only its check."""
    for name, recorder in installed_recorders().items():
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            try:
                yield from process.submit(_outcomes_of, name, recorder).result()
            except BrokenProcessPool:
                yield Outcome(name, "", Verdict.FAIL, "the framework crashed")


def _outcomes_of(name: str, recorder: Recorder) -> list[Outcome]:
    if recorder.checks is None:
        return [Outcome(name, "", None, "this recorder has no check")]
    try:
        checks: list[DeviceCheck] = list(resolve_name(recorder.checks)())
    except ModuleNotFoundError as error:
        return [Outcome(name, "", None, f"no {error.name}: {recorder.how_to_install}")]
    except Exception as error:
        return [Outcome(name, "", Verdict.FAIL, _in_one_line(error))]
    return [Outcome(name, check.device, *_tried(name, check)) for check in checks]


def _tried(name: str, check: DeviceCheck) -> tuple[Verdict, str]:
    with TemporaryDirectory() as folder:
        reference, candidate = Path(folder, "reference"), Path(folder, "candidate")
        try:
            for path, run in ((reference, check.reference), (candidate, check.run)):
                with record(path, stages=_STAGES):
                    run()
            findings = result_of(reference, [candidate]).worst
        except Exception as error:
            return Verdict.FAIL, _in_one_line(error)
        if findings.verdict is not Verdict.PASS:
            checks = (f": {fault.ruling.check}" for fault in findings.judgement.faults)
            return findings.verdict, headline(findings) + next(checks, "")
        version = findings.judgement.alignment.candidate.environment.get(name, "")
        error_size = max(ruling.measurement.relative_error for ruling in findings.judgement.rulings)
        return Verdict.PASS, f"{name} {version} agrees with NumPy to {error_size:.0e}"


def _in_one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"

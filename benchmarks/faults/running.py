"""Records a case and judges it."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from benchmarks.faults import (
    cache_and_expert_faults,
    controls,
    conversion_faults,
    decoder_faults,
    encoder_faults,
    fine_tuning_faults,
    gguf_faults,
    image_faults,
    keras_faults,
    loop_faults,
    onnx_faults,
    pretrained_faults,
    quantizer_faults,
    result_faults,
    seq2seq_faults,
    sharding_faults,
    training_faults,
)
from benchmarks.faults.model import Case
from benchmarks.faults.rivals import RIVALS, final_error
from benchmarks.ports.port import Port
from tracediff.golden.archive import write_archive
from tracediff.pipeline import result_of
from tracediff.report.faults import Explanation


@dataclass(frozen=True)
class Outcome:
    case: Case
    passed: bool
    first: Explanation | None
    share: float
    """The most of its allowance that a passing tensor used."""
    final_error: float
    rivals_passed: Mapping[str, bool]
    is_inconclusive: bool = False
    sketched: "Outcome | None" = None
    """The outcome with only a sketch of the reference."""

    @property
    def is_located(self) -> bool:
        """The blame may also fall on something inside the faulty module."""
        fault, first = self.case.fault, self.first
        if fault is None or first is None or first.stage != fault.stage:
            return False
        return any(
            fnmatchcase(first.reference, name) for name in (fault.module, f"{fault.module}.*")
        )

    @property
    def has_right_cause(self) -> bool:
        return bool(self.case.fault and self.first and self.first.kind in self.case.fault.causes)

    @property
    def has_wrong_cause(self) -> bool:
        return bool(self.first and self.first.kind) and not self.has_right_cause


def all_cases() -> list[Case]:
    sources = (
        controls,
        pretrained_faults,
        decoder_faults,
        cache_and_expert_faults,
        encoder_faults,
        fine_tuning_faults,
        gguf_faults,
        image_faults,
        keras_faults,
        loop_faults,
        onnx_faults,
        conversion_faults,
        quantizer_faults,
        result_faults,
        seq2seq_faults,
        sharding_faults,
        training_faults,
    )
    return sorted((c for source in sources for c in source.cases()), key=lambda c: c.subject.name)


def run(
    case: Case, folder: Path, *, keep: bool = False, rivals: bool = False, sketch: bool = False
) -> Outcome:
    """Traces that are already in `folder` are used again."""
    reference, candidate = traces_of(case, folder)
    outcome = _outcome(case, reference, candidate, rivals=rivals)
    if sketch:
        sketched = _outcome(case, _sketch_of(reference), candidate, rivals=False)
        outcome = replace(outcome, sketched=sketched)
    if not keep:
        shutil.rmtree(folder / case.name)
    return outcome


def _outcome(case: Case, reference: Path, candidate: Path, *, rivals: bool) -> Outcome:
    findings = result_of(reference, [candidate]).worst
    judgement, closest = findings.judgement, findings.closest_call
    return Outcome(
        case,
        judgement.verdict == "pass",
        findings.first_divergence,
        closest.check.share if closest else 0.0,
        final_error(judgement),
        {name: passes(judgement) for name, passes in RIVALS.items() if rivals},
        is_inconclusive=judgement.verdict == "inconclusive",
    )


@cache
def _sketch_of(reference: Path) -> Path:
    """Made afresh in each run, since a kept one may be from other code."""
    path = reference.with_suffix(".zip")
    write_archive(str(reference), str(path), sketch=True, force=True)
    return path


def traces_of(case: Case, folder: Path) -> tuple[Path, Path]:
    reference = _recorded(case.subject.reference, folder / case.subject.name / "reference")
    return reference, _recorded(case.candidate, folder / case.name)


def _recorded(build: Callable[[], Port], path: Path) -> Path:
    if not path.exists():
        build().record(path.with_suffix(".partial")).rename(path)
    return path

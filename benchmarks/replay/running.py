"""Replays a case of the fault benchmark."""

import shutil
import sys
from pathlib import Path

import tracediff
from benchmarks.faults.model import QUANTIZED, Case
from benchmarks.faults.running import traces_of
from benchmarks.ports import pretrained
from benchmarks.ports.replaying import replayed
from tracediff.check.planning import obstacle_to_replay
from tracediff.errors import TracediffError
from tracediff.pipeline import result_of
from tracediff.report.content.wording import gap_text

_TOO_SLOW_TO_STRESS = {"smollm2", *pretrained.MODELS}


def blamed(case: Case, folder: Path, *, stress: bool = False) -> list[str] | None:
    """What `--isolate --upcast` finds wrong. None if it cannot be replayed, or refuses to."""
    try:
        return _blamed(case, folder, stress) if _can_be_replayed(case, folder) else None
    except TracediffError as refusal:
        print(case.name, "is refused:", refusal, file=sys.stderr)
        return None


def _blamed(case: Case, folder: Path, stress: bool) -> list[str]:
    """Under stress, the reference is replayed too."""
    reference, free_run = traces_of(case, folder)
    build, mode = case.candidate, {"isolate": True, "upcast": True, "stress": stress}
    if tracediff.open(free_run).runs_graphs:  # As in `check`, the reference follows a graph.
        reference, free_run, build = free_run, reference, case.subject.reference
    candidate = replayed(reference, build, folder / "replay", free_run, **mode)
    if stress:
        stressed = reference.with_name("stressed")
        if not stressed.exists():
            replayed(reference, case.subject.reference, stressed, reference, **mode)
        reference = stressed
    judgement = result_of(reference, [candidate]).worst.judgement
    found = [divergence.reference for divergence in judgement.divergences]
    found += [gap_text(gap) for gap in judgement.gaps]
    shutil.rmtree(candidate)
    return found


def _can_be_replayed(case: Case, folder: Path) -> bool:
    """A replay feeds the modules of one process, in a framework."""
    reference, candidate = map(tracediff.open, traces_of(case, folder))
    if case.dtype in QUANTIZED:
        return not reference.runs_graphs
    return case.subject.can_replay and not obstacle_to_replay(reference, candidate)


def can_be_stressed(case: Case) -> bool:
    """Stress runs each level of the model three more times, and is for the forward pass."""
    is_training = case.subject.model.startswith("train") or case.subject.variant == "gradients"
    return not (is_training or case.dtype in QUANTIZED or case.subject.model in _TOO_SLOW_TO_STRESS)

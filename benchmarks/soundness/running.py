"""Records the passing pairs, and judges each spoiled candidate."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import tracediff
from benchmarks.faults import subjects
from benchmarks.faults.model import HALF, Case
from benchmarks.soundness.spoils import WAYS, Spoiled, Spoiler
from tracediff.judge.model import Verdict
from tracediff.pipeline import result_of
from tracediff.trace.in_memory import holding
from tracediff.trace.model import Trace


def pairs() -> list[Case]:
    """Each crosses frameworks, precisions or both."""
    cached = subjects.decoder("qwen2", "cached", chunks=((14,), (12, 1, 1)), layers=2)
    return [
        Case(subjects.script("mlx", steps=5), "float32"),
        Case(subjects.script("mlx", steps=5), "bfloat16"),
        Case(subjects.script("flax", steps=5), "float32"),
        Case(subjects.script("torch", "autocast", steps=5), "float16"),
        Case(subjects.decoder("llama", layers=2), "float32"),
        Case(subjects.decoder("llama", layers=2), "bfloat16"),
        Case(subjects.decoder("gemma2", "gradients", gradients=True, layers=2), "float32"),
        Case(cached, "float16"),
        Case(subjects.resnet_in_mlx(size=32), "float32"),
        Case(subjects.resnet_in_linen(size=32), "bfloat16"),
    ]


def tries(case: Case, folder: Path, count: int, seed: int) -> Iterator[tuple[Spoiled, Verdict]]:
    ports = {"reference": case.subject.reference(), "candidate": case.candidate()}
    reference, candidate = (
        _in_memory(port.record(folder / side, steps="0:2")) for side, port in ports.items()
    )
    clean = result_of(reference, [candidate]).worst
    if clean.verdict is not Verdict.PASS:
        raise RuntimeError(f"{case.name} does not pass even unspoiled")
    spoiler = Spoiler(clean.judgement.alignment.candidate, clean, is_half=case.dtype in HALF)
    random = np.random.default_rng(seed)
    for number in range(count):
        spoiled = spoiler.spoil(WAYS[number % len(WAYS)], random)
        yield spoiled, result_of(reference, [spoiled.trace]).verdict


def _in_memory(path: Path) -> Trace:
    """Since it is compared hundreds of times."""
    trace = tracediff.open(path)
    return replace(trace, entries=[e if e.absent else holding(e, e.read()) for e in trace])

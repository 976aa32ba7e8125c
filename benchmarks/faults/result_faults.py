"""Faults in results that are logged by hand."""

from collections.abc import Iterator
from typing import Any

import torch

import tracediff
from benchmarks.faults.model import ALL, Case, Fault, Plant, Subject, planted
from benchmarks.faults.plants import code
from benchmarks.faults.subjects import in_place
from benchmarks.ports.detector import Detector
from benchmarks.ports.port import Port


def cases() -> Iterator[Case]:
    recorded = Subject("detector", "", _recorded, in_place(_recorded))
    logged = Subject("detector", "logged-as-float32", _logged, _logged)
    yield from (Case(subject, dtype) for subject in (recorded, logged) for dtype in ALL)
    scales = code("", "self.head(features)", "1.1 * self.head(features)")
    yield from planted(logged, [Fault("scaled", scales, "logits", "scores", ["factor"])])


def _built(dtype: str) -> tuple[Any, Any]:
    torch.manual_seed(0)
    return Detector().to(getattr(torch, dtype)), torch.randn(16, 24).to(getattr(torch, dtype))


def _recorded(dtype: str = "float32") -> Port:
    model, given = _built(dtype)
    return Port(model, lambda: model(given))


def _logged(dtype: str = "float32", plant: Plant = lambda _: None) -> Port:
    """The model runs before the recording begins, so only what is logged is seen."""
    model, given = _built(dtype)
    plant(model)
    results = {name: value.detach().float().numpy() for name, value in model(given).items()}

    def run() -> None:
        for name, value in results.items():
            tracediff.log(name, value, "logits")

    return Port(model, run)

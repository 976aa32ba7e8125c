"""Chooses the tensors that a page of bounded size has pictures of, the most telling first."""

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tracediff.judge.model import Judgement, Ruling, Status
from tracediff.progress import progress
from tracediff.report.content.one_tensor import worst_elements
from tracediff.report.figures.distributions import Distributions
from tracediff.report.figures.heat import LEVELS, Grid, Resolution
from tracediff.report.figures.inspection import Inspection, inspect
from tracediff.trace.dtypes import Array
from tracediff.trace.stages import Stage

_RESOLUTION = Resolution(panels=16, rows=64, columns=192)
_FIRST_DIVERGENCES = 12
_DEPENDENT = 0.75


@dataclass(frozen=True)
class Budget:
    compressed_bytes: int = 2_000_000
    elements: int = 50_000_000
    tensors: int = 2_000

    def shared_by(self, count: int) -> "Budget":
        return Budget(self.compressed_bytes // count, self.elements // count, self.tensors // count)


def pictures_of(
    judgement: Judgement, budget: Budget, required: Sequence[Ruling]
) -> dict[Ruling, dict[str, Any] | None]:
    """None for a pair of which there can be no picture."""
    chosen = list(_affordable(judgement, budget, required))
    pictures: dict[Ruling, dict[str, Any] | None] = {}
    room = budget.compressed_bytes
    with progress("Drawing", sum(ruling.pair.reference.size for ruling in chosen)) as advance:
        for ruling in chosen:
            if room <= 0 and ruling not in required:
                break
            inspection = inspect(ruling, judgement.alignment.reference, _RESOLUTION)
            pictures[ruling] = _picture(inspection) if inspection else None
            room -= len(zlib.compress(json.dumps(pictures[ruling]).encode(), 1))
            advance(ruling.pair.reference.size)
    return pictures


def _affordable(
    judgement: Judgement, budget: Budget, required: Sequence[Ruling]
) -> Iterator[Ruling]:
    divergences = judgement.divergences[:_FIRST_DIVERGENCES]
    wanted = dict.fromkeys(
        [
            *required,
            *(divergence.ruling for divergence in divergences),
            *(ruling for divergence in divergences for ruling in divergence.agreeing[-4:]),
            *sorted(judgement.rulings, key=_dullness),
        ]
    )
    elements, tensors = budget.elements, budget.tensors
    for ruling in wanted:
        size = ruling.pair.reference.size
        if ruling in required:
            yield ruling
        elif tensors and size <= elements:
            elements, tensors = elements - size, tensors - 1
            yield ruling


def _dullness(ruling: Ruling) -> tuple[bool, ...]:
    return (
        ruling.status is not Status.FAIL,
        not ruling.measurement.max_abs and ruling.status.agrees,
        ruling.entry.stage is not Stage.LOGITS,
        ruling.status is Status.PASS,
        ruling.entry.stage is Stage.PARAMETERS,
    )


def _picture(inspection: Inspection) -> dict[str, Any]:
    heat, values, worst = inspection.heat, inspection.distributions, worst_elements(inspection)
    return {
        "heat": {
            "picture": _grid(heat.picture),
            "strips": list(map(_grid, heat.strips)),
            "low": heat.low,
            "high": heat.high,
        },
        "values": _values(values) if values else None,
        "isAboutValues": bool(values and (heat.picture.is_even or values.dependence > _DEPENDENT)),
        "worst": {"title": worst.title, "header": worst.header, "rows": worst.rows},
    }


def _values(values: Distributions) -> dict[str, Any]:
    shares = np.log1p(values.errors) / np.log1p(max(values.errors.max(), 1))
    return {
        "low": values.low,
        "high": values.high,
        "largestError": values.largest_error,
        "sides": values.sides.tolist(),
        "density": _characters(np.ceil(shares * (LEVELS - 1))),
    }


def _grid(grid: Grid) -> dict[str, Any]:
    return {"rulers": list(map(asdict, grid.rulers)), "levels": _characters(grid.levels)}


def _characters(levels: Array) -> str:
    """A level is one character, counted from "0"."""
    return (levels + ord("0")).astype(np.uint8).tobytes().decode("ascii")

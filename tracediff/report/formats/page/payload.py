"""The data that the page's script shows. `assets/data.js` reads it.

It is compressed, so that no name can close a tag, and in parts, so that a page with very many
tensors unpacks only the list of them when it opens.
"""

import base64
import gzip
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tracediff.align.model import Alignment, Unpaired
from tracediff.judge.model import Ruling
from tracediff.report.content import one_tensor
from tracediff.report.content.names import known_as, short_name
from tracediff.report.figures.courses import Point
from tracediff.report.findings import UNPAIRED, Findings
from tracediff.report.formats.as_json import strict
from tracediff.report.formats.page.ledger import MEANINGS
from tracediff.report.formats.page.pictures import Budget, pictures_of
from tracediff.text import printable

_PART = 128
_MOST_REQUIRED = 8

_Item = Ruling | Unpaired
_Pictures = Mapping[Ruling, dict[str, Any] | None]


def payload_of(findings: Findings, budget: Budget, tensor: str | None) -> list[str]:
    """The index, then the details of each `_PART` tensors."""
    judgement = findings.judgement
    items: list[_Item] = [*judgement.rulings, *judgement.unpaired]
    asked = [] if tensor is None else one_tensor.named(judgement, tensor)[:_MOST_REQUIRED]
    starts = [divergence.ruling for divergence in judgement.divergences]
    featured = next(iter(starts), None) or findings.closest_call
    required = [item for item in (featured, *asked) if isinstance(item, Ruling)]
    pictures = pictures_of(judgement, budget, required)
    numbers: dict[_Item | None, int] = {item: number for number, item in enumerate(items)}
    paths = judgement.alignment.reference.path, judgement.alignment.candidate.path
    index = {
        "tensors": [_row(item, judgement.alignment) for item in items],
        "modules": [
            [printable(ref), printable(cand)]
            for ref, cand in {a.path: b.path for a, b, _ in judgement.alignment.calls}.items()
        ],
        "courses": [
            {
                "title": course.title,
                "step": course.step,
                "decades": course.decades,
                "tensors": [numbers[point.ruling] for point in course.points],
            }
            for course in findings.courses
        ],
        "drift": strict(list(map(asdict, findings.drift))),
        "first": numbers[starts[0]] if starts else None,
        "firstName": next(
            (
                printable(short_name(f.ruling, f, judgement.alignment))
                for f in judgement.divergences
            ),
            "",
        ),
        "featured": numbers.get(featured),
        "asked": numbers[asked[0]] if asked else None,
        "command": printable(shlex.join(["tracediff", "compare", *paths])),
        "meanings": MEANINGS,
        "part": _PART,
    }
    parts = (items[start : start + _PART] for start in range(0, len(items), _PART))
    details = ([_details(item, judgement.alignment, pictures) for item in part] for part in parts)
    return [_packed(index), *map(_packed, details)]


def _row(item: _Item, alignment: Alignment) -> Sequence[object]:
    entry = item.entry
    place = printable(entry.label), entry.stage, entry.step
    if isinstance(item, Unpaired):
        return *place, UNPAIRED, f"{item.side} only", None, None, 0
    point, cand = Point.of(item), item.pair.candidate.entry.label
    other = "" if cand == entry.label else printable(cand)
    goes_by_other = int(bool(other) and known_as(item, alignment) is not entry)
    figures = _rounded(point.error), _rounded(point.allowed)
    return *place, item.status, other, *figures, goes_by_other


def _details(item: _Item, alignment: Alignment, pictures: _Pictures) -> dict[str, Any]:
    if isinstance(item, Unpaired):
        lines, picture = one_tensor.unpaired_lines(item, alignment), {}
    else:
        lines = one_tensor.pair_lines(item, alignment)
        picture = pictures.get(item, {"omitted": True}) or {}
    return {"lines": [[x.label, printable(x.text), x.tone, x.is_code] for x in lines], **picture}


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.3g}") if value is not None and math.isfinite(value) else None


def _packed(data: object) -> str:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()

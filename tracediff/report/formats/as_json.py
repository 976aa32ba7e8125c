"""The report as JSON data. `report.schema.json` describes it."""

import json
import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from tracediff.explain.wording import check_text, quantity_name
from tracediff.judge.checks import elements_outside
from tracediff.judge.model import Excuse, Ruling, Standing, Status
from tracediff.report.content.summary import headline
from tracediff.report.content.wording import drop_text, gap_text, reason_text, unpaired_reasons
from tracediff.report.findings import Findings
from tracediff.report.result import Result

SCHEMA = 1
_MOST_INDICES = 64


def as_text(result: Result) -> str:
    return json.dumps(as_json(result), indent=1, allow_nan=False) + "\n"


def as_json(result: Result) -> dict[str, Any]:
    return dict(strict(_several(result) if result.peers else _comparison(result.worst)))


def _several(result: Result) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "verdict": result.verdict,
        "odd_one_out": result.odd_path,
        "comparisons": list(map(_comparison, result.comparisons)),
        "matrix": [
            {
                "traces": [result.paths[number] for number in pair],
                "verdict": findings.verdict,
                "summary": headline(findings),
            }
            for pair, findings in result.matrix.items()
        ],
    }


def _comparison(findings: Findings) -> dict[str, Any]:
    judgement, first = findings.judgement, findings.first_divergence
    states = Counter(judgement.ledger.standings.values())
    return {
        "schema": SCHEMA,
        "verdict": findings.verdict,
        "reference": judgement.alignment.reference.path,
        "candidate": judgement.alignment.candidate.path,
        "first_divergence": first and asdict(first),
        "faults": [*(asdict(d) for _, d in findings.faults), *map(asdict, findings.gap_faults)],
        "divergences": [asdict(explanation) for _, explanation in findings.divergences],
        "problems": [gap_text(gap) for gap in findings.gaps],
        "experiments": list(map(asdict, findings.experiments)),
        "notes": findings.notes,
        "coverage": findings.coverage,
        "ledger": {state: states[state] for state in Standing},
        "precision_drops": list(map(drop_text, judgement.precision_drops)),
        "sensitivity": findings.sensitivity and asdict(findings.sensitivity),
        "stages": {
            stage: {
                "verdict": summary.verdict,
                "paired": summary.paired,
                "reference_only": summary.reference_only,
                "candidate_only": summary.candidate_only,
                "statuses": {status: summary.statuses.get(status, 0) for status in Status},
            }
            for stage, summary in findings.stages.items()
        },
        "cases": [
            {"root": case.root, "name": case.name, "labels": case.labels, "verdict": case.verdict}
            for case in findings.cases
        ],
        "failing_cases_have": findings.failing_cases_have,
        "predictions": list(map(asdict, findings.predictions)),
        "kernels_ran_on": findings.kernels_ran_on,
        "drift": [asdict(row) for row in findings.drift],
        "tensors": list(map(_tensor, judgement.rulings)),
        "unpaired": [
            {
                "side": item.side,
                "stage": item.entry.stage,
                "step": item.entry.step,
                "name": item.entry.label,
                "reason": reason,
                "state": judgement.ledger.standings.get(item.entry),
            }
            for item, reason in unpaired_reasons(judgement).items()
        ],
        "unmeasured": [
            {
                "stage": pair.reference.entry.stage,
                "step": pair.reference.entry.step,
                "reference": pair.reference.entry.label,
                "candidate": pair.candidate.entry.label,
                "reason": reason,
            }
            for pair, reason in judgement.unmeasured.items()
        ],
    }


def _tensor(ruling: Ruling) -> dict[str, Any]:
    pair, measured, check = ruling.pair, ruling.measurement, ruling.check
    ref, cand = pair.entries
    figures = {
        "max_abs": measured.max_abs,
        "mean_abs": measured.mean_abs,
        "rel_l2": measured.rel_l2,
        "worst_row": measured.worst_row,
        "cosine": measured.cosine,
        "worst_index": measured.worst_index,
    }
    return {
        "stage": ref.stage,
        "step": ref.step,
        "reference": ref.label,
        "candidate": cand.label,
        "status": ruling.status,
        "estimated": pair.is_sampled,
        "elements": measured.elements,
        **(figures if pair.is_measurable else dict.fromkeys(figures)),
        "outside_tolerance": elements_outside(ruling),
        "masked": measured.masked,
        "nans": [measured.reference_nans, measured.candidate_nans],
        "infinities": [measured.reference_infinities, measured.candidate_infinities],
        "dtypes": [ref.dtype, cand.dtype],
        "shapes": [ref.shape, cand.shape],
        "layouts": [list(map(str, view.layout)) for view in (pair.reference, pair.candidate)],
        "check": {
            "quantity": quantity_name(check),
            "observed": check.observed,
            "allowed": check.allowed,
            "text": check_text(check),
            "terms": [
                {"operator": term.operator, "name": term.name, "value": term.value}
                for term in check.terms
            ],
        },
        "reason": reason_text(ruling),
        "excuse": ruling.excuse and _excuse(ruling.excuse),
    }


def _excuse(excuse: Excuse) -> dict[str, Any]:
    indices = excuse.indices[:_MOST_INDICES]
    count = len(excuse.indices)
    return {"kind": excuse.reason, "unit": excuse.unit, "count": count, "indices": indices}


def strict(value: Any) -> Any:
    """Plain types only, and null for a figure that JSON cannot spell."""
    if isinstance(value, dict):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(strict, value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return str(value) if isinstance(value, str) else value

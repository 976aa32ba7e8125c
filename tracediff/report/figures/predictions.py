"""How much quantising a model has changed what it predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracediff.align.model import Pair
from tracediff.grouping import grouped
from tracediff.judge.model import Judgement, Quantity, Ruling
from tracediff.judge.quantized.formats import QuantizedPair, is_quantized
from tracediff.measure.distributions import kl_divergence
from tracediff.measure.engine import same_argmax
from tracediff.trace.model import QUANTIZES, Role
from tracediff.trace.stages import Stage

_WIDE_ALLOWANCE = 0.25


@dataclass(frozen=True)
class Predictions:
    """Over the last axis of one result of the model, in all of its calls."""

    name: str
    rows: int
    kl: float
    top1: float


def differs_in_quantization(judgement: Judgement) -> bool:
    weights = (p for p in judgement.alignment.pairs if p.reference.entry.stage is Stage.PARAMETERS)
    has_lossy_weights = any(is_quantized(pair) and not _share_a_format(pair) for pair in weights)
    traces = judgement.alignment.reference, judgement.alignment.candidate
    ref, cand = ({c.settings.get(QUANTIZES + "bits") for c in t.calls.values()} for t in traces)
    return has_lossy_weights or bool((ref ^ cand) - {None})


def _share_a_format(pair: Pair) -> bool:
    """A sketch keeps a format's name, but not its blocks."""
    return (
        pair.reference.dtype == pair.candidate.dtype
        if pair.is_sampled
        else bool(QuantizedPair.of(pair))
    )


def is_hidden_by_quantization(judgement: Judgement) -> bool:
    """Whether some tensor was allowed so much for the weights' format that a fault could hide."""
    if judgement.alignment.candidate.is_replay:
        return False
    checks = (r.checks[0] for r in judgement.rulings if r.entry.stage is Stage.ACTIVATIONS)
    is_wide = any(
        check.quantity is Quantity.ERROR and check.allowed > _WIDE_ALLOWANCE for check in checks
    )
    return is_wide and differs_in_quantization(judgement)


def predictions_of(judgement: Judgement) -> list[Predictions]:
    # In a replay, the last layer may have been given the reference's values.
    if judgement.alignment.candidate.is_replay or not differs_in_quantization(judgement):
        return []
    results = list(filter(_may_be_logits, judgement.rulings))
    named = [r for r in results if any("logits" in entry.slot for entry in r.pair.entries)]
    by_name = grouped(named or results, lambda ruling: ruling.entry.name)
    return [_predictions(name, rulings) for name, rulings in by_name.items()]


def _may_be_logits(ruling: Ruling) -> bool:
    view = ruling.pair.reference
    return (
        ruling.entry.stage is Stage.LOGITS
        and ruling.entry.role is not Role.INPUT
        and ruling.pair.is_measurable
        and not ruling.pair.is_sampled
        and ruling.measurement.elements > 0
        and not (view.dtype.is_exact or view.entry.absent)
        and view.shape[-1:] > (1,)
    )


def _predictions(name: str, rulings: Sequence[Ruling]) -> Predictions:
    agreeing, total, divergence = 0, 0, 0.0
    for pair in (ruling.pair for ruling in rulings):
        same, rows = same_argmax(pair.reference, pair.candidate, pair.keep)
        agreeing, total = agreeing + same, total + rows
        divergence += rows * kl_divergence(pair.reference, pair.candidate, pair.keep)
    return Predictions(name, total, divergence / total, agreeing / total)

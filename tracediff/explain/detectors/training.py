"""Causes in the loss and the backward pass."""

from tracediff.explain.context import Cause, FaultContext, elements_of
from tracediff.explain.detectors.arithmetic import figure
from tracediff.explain.wording import check_text
from tracediff.judge.blame import LOSS
from tracediff.judge.history import weight_identity
from tracediff.judge.model import Quantity
from tracediff.trace.stages import Stage


def missing_gradient(context: FaultContext) -> Cause | None:
    if context.ruling.check.quantity is not Quantity.ABSENT_GRADIENT:
        return None
    text = "a stopped gradient, or a frozen parameter"
    return Cause("stopped_gradient", text, check_text(context.ruling.check))


def accumulated_gradient(context: FaultContext) -> Cause | None:
    if context.entry.stage is not Stage.GRADIENTS:
        return None
    before = (
        ruling.pair
        for ruling in context.judgement.rulings
        if (ruling.entry.stage, ruling.entry.step) == (Stage.GRADIENTS, context.entry.step - 1)
        and weight_identity(ruling.pair) == weight_identity(context.ruling.pair)
        and ruling.pair.is_measurable
        and ruling.pair.reference.shape == context.ruling.pair.reference.shape
    )
    if any(context.is_explained_by(context.values[0] + elements_of(pair)[1]) for pair in before):
        evidence = "candidate = reference + the gradient of the step before"
        return Cause("accumulation", "gradients are not zeroed between steps", evidence)
    return None


def undivided_loss(context: FaultContext) -> Cause | None:
    if context.entry.stage is not Stage.GRADIENTS or context.divergence.reference != LOSS:
        return None
    measured = context.ruling.measurement
    factor = figure(measured.candidate_size / measured.reference_size)
    text = "the share of each micro-batch's loss, as when it is divided only after backward"
    return Cause("reduction", text, f"every gradient is {factor} x the reference's")


def loss_reduction(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    if context.entry.stage is not Stage.LOSS or ref.size != 1 or not (ref.any() and cand.any()):
        return None
    factor = cand.item() / ref.item()
    count = max(factor, 1 / factor) if factor > 0 else 0.0
    evidence = f"candidate = {figure(factor)} x reference"
    if count > 1.5 and abs(count / round(count) - 1) <= min(context.allowed, 0.02):
        text = (
            f"the loss's reduction: a sum on one side and a mean on the other, over {round(count)}"
        )
        return Cause("reduction", text, evidence)
    return None

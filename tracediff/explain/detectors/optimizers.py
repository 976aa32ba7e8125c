"""Causes in the optimizer, and in running statistics."""

import math

import numpy as np

from tracediff.explain.context import Cause, FaultContext, elements_of, relative_error
from tracediff.explain.detectors.arithmetic import figure, fitted_factor
from tracediff.explain.detectors.settings import is_same_setting
from tracediff.judge.checks import is_counter
from tracediff.judge.noise.precision import stored_eps
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_STATE_SETTINGS = ("beta1", "beta2", "momentum", "dampening", "alpha")
_UPDATE_SETTINGS = ("lr", "eps", "weight_decay", "bias_correction", "nesterov", "amsgrad")
"""Frameworks give other settings the same names with other meanings."""


def lost_update(context: FaultContext) -> Cause | None:
    if (moves := _moves(context)) is None or moves[1].any() == moves[2].any():
        return None
    side = "candidate" if moves[1].any() else "reference"
    return Cause("lost_update", "an update that is lost", f"the {side}'s tensor did not change")


def optimizer_settings(context: FaultContext) -> Cause | None:
    is_state = context.entry.stage is Stage.OPTIMIZER
    if not is_state and (_moves(context) is None or _is_statistic(context)):
        return None
    alignment = context.judgement.alignment
    step = _step_of_update(context)
    traces = alignment.reference, alignment.candidate
    ref, cand = (
        t.optimizer_run(e.path, step)
        for t, e in zip(traces, context.ruling.pair.entries, strict=True)
    )
    if ref is None or cand is None:
        return None
    differences = [
        f"{key} is {_short(cand.settings[key])}, not {_short(value)}"
        for key, value in ref.settings.items()
        if key in cand.settings
        and not is_same_setting(value, cand.settings[key])
        and (key in _STATE_SETTINGS or (key in _UPDATE_SETTINGS and not is_state))
    ]
    if not differences:
        return None
    fitted = fitted_update(context)
    names = ", ".join(text.partition(" ")[0].replace("_", " ") for text in differences)
    evidence = "; ".join([*differences, *([fitted.evidence] if fitted else [])])
    return Cause("optimizer", f"the optimizer's settings: {names}", evidence)


def clipping(context: FaultContext) -> Cause | None:
    """One side's gradient counts for less, by what brings the norm of all to a round number."""
    step = _step_of_update(context)
    own = (
        r for r in context.operands() if (r.entry.stage, r.entry.step) == (Stage.GRADIENTS, step)
    )
    run = context.judgement.alignment.reference.optimizer_run(context.entry.path, step)
    if (gradient := next((elements_of(r.pair)[0] for r in own), None)) is None or run is None:
        return None
    moves, beta, rate = _moves(context), run.settings.get("beta1"), run.settings.get("lr")
    ref, cand = moves[1:] if moves else context.values
    if moves and isinstance(rate, float):
        share = -rate
    elif context.entry.slot == "first_moment" and isinstance(beta, float):
        share = 1 - beta
    else:
        share = float(context.entry.slot == "momentum")
    if not share or gradient.shape != ref.shape:
        return None
    lost = float(fitted_factor(share * gradient, cand - ref))
    rest = np.linalg.norm(cand - ref - lost * share * gradient) / np.linalg.norm(cand - ref)
    everything = {
        r.entry.checksum: r.measurement.reference_size * math.sqrt(r.measurement.elements)
        for r in context.judgement.rulings
        if (r.entry.role, r.entry.step) == (Role.GRADIENT, step)
    }
    norm = math.hypot(*everything.values())
    limit = norm * (1 - abs(lost))
    if not (rest < 0.1 and limit > 0 and math.isclose(limit, float(f"{limit:.2g}"), rel_tol=1e-3)):
        return None
    side = "candidate" if lost < 0 else "reference"
    evidence = f"the gradients' norm is {norm:.3g}, and only the {side} clips it to {limit:.2g}"
    return Cause("optimizer", "gradient clipping on one side", evidence)


def fitted_update(context: FaultContext) -> Cause | None:
    """Fits the candidate's update as a multiple of the reference's, plus one of the weight."""
    if (moves := _moves(context)) is None or _is_statistic(context):
        return None
    before, ref, cand = (values.reshape(-1) for values in moves)
    rounding = 2 * stored_eps(context.ruling.pair) * np.linalg.norm(before)

    def explains(prediction: Array) -> bool:
        return bool(
            np.linalg.norm(prediction - cand) <= 0.2 * np.linalg.norm(ref - cand) + rounding
        )

    decay = float(fitted_factor(before, cand - ref))
    factor = float(fitted_factor(ref, cand))
    by_decay, by_factor = ref + decay * before, factor * ref
    if explains(by_decay) and relative_error(by_decay, cand) < relative_error(by_factor, cand):
        evidence = f"the updates differ by {decay:.3g} x the weight"
        return Cause("optimizer", "the optimizer's weight decay", evidence)
    if explains(by_factor):
        evidence = f"the candidate's update is {figure(factor)} x the reference's"
        is_correction = math.isclose(max(factor, 1 / (factor or 1)), math.sqrt(10), rel_tol=0.02)
        text = (
            "Adam's bias correction"
            if is_correction and not context.entry.step
            else "its rate, or clipping"
        )
        return Cause("optimizer", f"the size of the optimizer's step: {text}", evidence)
    return None


def another_step(context: FaultContext) -> Cause | None:
    if context.entry.stage is not Stage.OPTIMIZER:
        return None
    for ruling in context.judgement.rulings:
        is_now = ruling.entry.step == context.entry.step and ruling.pair.reference.size == 1
        if is_now and is_counter(ruling.pair) and not ruling.status.agrees:
            ref, cand = (int(count.item()) for count in elements_of(ruling.pair))
            text = "the optimizer's state is reset, or it runs another number of times"
            return Cause("optimizer", text, f"its step counter is {cand}, not {ref}")
    return None


def decay_in_state(context: FaultContext) -> Cause | None:
    """Adam adds weight decay to the gradient, and so to its state. AdamW does not."""
    if context.entry.stage is not Stage.OPTIMIZER:
        return None
    ref, cand = context.values
    weights = (r for r in context.operands() if r.entry.stage is Stage.PARAMETERS)
    for weight in (elements_of(ruling.pair)[0] for ruling in weights):
        if weight.shape == ref.shape and weight.size > 1:
            factor = float(fitted_factor(weight, cand - ref))
            if context.is_explained_by(ref + factor * weight):
                text = "weight decay enters the gradient on one side only (Adam against AdamW)"
                return Cause("optimizer", text, f"the states differ by {factor:.3g} x the weight")
    return None


def running_statistic(context: FaultContext) -> Cause | None:
    if (moves := _moves(context)) is None or not _is_statistic(context):
        return None
    _, ref, cand = moves
    factor = float(fitted_factor(ref, cand))
    if np.linalg.norm(factor * ref - cand) <= 0.1 * np.linalg.norm(ref - cand):
        evidence = f"it moves {figure(factor)} x as far as the reference's"
        return Cause("statistic", "the momentum of a running statistic", evidence)
    if (
        "var" in context.entry.name
        and len(set(np.sign(cand - ref).flat)) == 1
        and context.error < 0.05
    ):
        evidence = f"every channel is {'lower' if (cand < ref).all() else 'higher'}, by a little"
        return Cause("statistic", "a biased against an unbiased running variance", evidence)
    return None


def _moves(context: FaultContext) -> tuple[Array, Array, Array] | None:
    """The weight before its update, and how each side's moved."""
    if context.entry.stage not in (Stage.UPDATES, Stage.PARAMETERS):
        return None
    for ruling in reversed(context.divergence.agreeing):
        if ruling.entry.stage is Stage.PARAMETERS and ruling.pair.is_measurable:
            before = elements_of(ruling.pair)
            if before[0].shape == context.values[0].shape:
                return before[0], context.values[0] - before[0], context.values[1] - before[1]
    return None


def _step_of_update(context: FaultContext) -> int:
    """A step's parameters are what the step before left."""
    return context.entry.step - (context.entry.stage is Stage.PARAMETERS)


def _is_statistic(context: FaultContext) -> bool:
    return any(entry.role is Role.BUFFER for entry in context.ruling.pair.entries)


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)

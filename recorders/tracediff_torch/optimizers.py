"""Records the settings and state of torch.optim's optimizers, and the weights that they leave."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tracediff.capture.leaves import Leaf, Weight
from tracediff.capture.session import Session
from tracediff.capture.training import State
from tracediff_torch.gradients import names_by_identity

_STATE_NAMES = {
    "exp_avg": State.FIRST_MOMENT,
    "grad_avg": State.FIRST_MOMENT,
    "exp_avg_sq": State.SECOND_MOMENT,
    "square_avg": State.SECOND_MOMENT,
    "variance": State.SECOND_MOMENT,
    "sum": State.SECOND_MOMENT,
    "max_exp_avg_sq": State.MAX_SECOND_MOMENT,
    "row_var": State.SECOND_MOMENT_ROWS,
    "exp_avg_sq_row": State.SECOND_MOMENT_ROWS,
    "col_var": State.SECOND_MOMENT_COLUMNS,
    "exp_avg_sq_col": State.SECOND_MOMENT_COLUMNS,
    "momentum_buffer": State.MOMENTUM,
}
# Adafactor keeps the axis that it averaged over, which other libraries drop.
_KEPT_AXES = {"row_var": -1, "col_var": -2}
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


def hook_optimizers(session: Session) -> None:
    training = session.training

    def before(optimizer: Any, *_: Any) -> None:
        loose = [p for p in _parameters(session, optimizer).values() if not p[0].root]
        training.parameters([name for (name,) in loose])
        training.gradients([replace(name, value=name.value.grad) for (name,) in loose])

    def after(optimizer: Any, *_: Any) -> None:
        names = _parameters(session, optimizer)
        for group in optimizer.param_groups:
            members = [name.name for tensor in group["params"] for name in names[id(tensor)]]
            training.optimized(type(optimizer).__name__, list(_settings(optimizer, group)), members)
        training.state(list(_state(optimizer, names)))
        loose = [name for (name, *_) in names.values() if not name.root]
        training.updated(session.calls.models.weights() + loose)

    for register, hook in (
        (register_optimizer_step_pre_hook, before),
        (register_optimizer_step_post_hook, after),
    ):
        session.patches.on_undo(register(torch._disable_dynamo(hook)).remove)


def _parameters(session: Session, optimizer: Any) -> dict[int, list[Weight]]:
    """The names of an optimizer's tensors. One that is in no model is named by its position."""
    names = names_by_identity(session)
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return {
        id(tensor): names.get(id(tensor), [Weight("", f"parameter.{position}", tensor)])
        for position, tensor in enumerate(tensors)
    }


def _settings(optimizer: Any, group: Mapping[str, Any]) -> Iterator[Leaf]:
    for name, value in group.items():
        if name == "betas":
            yield from (Leaf(f"beta{number}", beta) for number, beta in enumerate(value, start=1))
        elif name not in _NOT_SETTINGS:
            yield Leaf(name, value)
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        yield Leaf("bias_correction", True)


def _state(optimizer: Any, names: Mapping[int, list[Weight]]) -> Iterator[Weight]:
    counters = []
    for tensor, state in optimizer.state.items():
        for key, value in state.items():
            if key == "step":
                counters.append(int(value))
            elif isinstance(value, torch.Tensor):
                slot = _STATE_NAMES.get(key, key)
                if key in _KEPT_AXES:
                    value = value.squeeze(_KEPT_AXES[key])
                yield from (replace(n, value=value, slot=slot) for n in names.get(id(tensor), ()))
    if counters:
        yield Weight("", "", max(counters), slot=State.STEP)

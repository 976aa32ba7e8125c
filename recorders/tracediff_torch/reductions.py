"""Gradients that a program reduces over its ranks by hand, once the backward pass is over."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tracediff.capture.session import Session
from tracediff.capture.tensors.leaves import Weight, find_leaves
from tracediff_torch.gradients import parameters
from tracediff_torch.shards import local_part
from tracediff_torch.tensors import TorchTensors

_COLLECTIVES = ("all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_into_tensor")


class Reductions:
    """After a collective that may hold gradients, they are recorded anew when they are next used.

    Not at once, because the program may still have to divide them by the number of ranks.
    """

    def __init__(self, session: Session, tensors: TorchTensors) -> None:
        self._session = session
        self._tensors = tensors
        self._reduced: list[Weight] = []
        self._is_open = False
        self._is_scaled = False

    def install(self) -> None:
        patches = self._session.patches
        users = (
            (torch.nn.utils, "clip_grad_norm_"),
            (torch.nn.utils, "clip_grad_value_"),
            (torch.nn.utils, "clip_grads_with_norm_"),
            (torch.nn.Module, "zero_grad"),
            (torch.optim.Optimizer, "zero_grad"),
        )
        for owner, name in users:
            patches.wrap(owner, name, self._use)
        for name in _COLLECTIVES:
            patches.wrap(torch.distributed, name, self._collective)
        patches.wrap(torch.autograd, "backward", self._backward)
        patches.wrap(torch.amp.GradScaler, "unscale_", self._unscale)
        before_step = self._session.guard.around(lambda *_: self._record())
        patches.on_undo(register_optimizer_step_pre_hook(before_step).remove)
        self._session.tape.before_step_ends.append(self._record)

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._reduced, self._is_open = [], False
        result = original(*args, **kwargs)
        tape = self._session.tape
        self._is_open, self._is_scaled = tape.step.in_full and not tape.backward_passes, True
        return result

    def _unscale(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_scaled = False
        return original(*args, **kwargs)

    def _collective(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_open and not self._reduced and not torch.compiler.is_compiling():
            trained = [p for p in parameters(self._session) if _gradient(p) is not None]
            sizes = {p.value.numel() for p in trained}
            sent = [leaf.value.numel() for leaf in find_leaves((args, kwargs), torch.is_tensor)]
            # A loss or a norm that is reduced for the log is no gradient, nor a bucket of them.
            if sizes and max(sent, default=0) >= min(sizes - {1}, default=1):
                self._reduced = trained
        return original(*args, **kwargs)

    def _use(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._record()
        return original(*args, **kwargs)

    def _record(self) -> None:
        if torch.compiler.is_compiling():
            return
        reduced, self._reduced, self._is_open = self._reduced, [], False
        gradients = [replace(p, value=_gradient(p)) for p in reduced]
        # A program that updates its weights itself may have cleared them by now.
        if any(g.value is not None and local_part(g.value)[0].any() for g in gradients):
            if self._is_scaled:
                gradients = [replace(g, value=self._tensors.unscaled(g.value)) for g in gradients]
            self._session.training.gradients(gradients)


def _gradient(parameter: Weight) -> Any:
    return parameter.value.grad if parameter.value.is_leaf else None

"""Gradients that a program reduces over its ranks by hand, once the backward pass is over."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tracediff.recorder import Session, Weight, find_leaves
from tracediff_torch.gradients import gradient_of, parameters
from tracediff_torch.shards import local_part
from tracediff_torch.tensors import TorchTensors

_COLLECTIVES = ("all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_into_tensor")
_MEASURES = (
    *((torch, name) for name in ("norm", "pow", "square", "_foreach_norm")),
    *((torch.linalg, name) for name in ("norm", "vector_norm")),
    *((torch.Tensor, n) for n in ("norm", "pow", "__pow__", "square", "clamp", "clamp_", "clip_")),
)
"""What clipping by hand begins with."""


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
        self._unclipped: set[int] = set()
        """The parameters whose reduced gradients were recorded as they were first measured."""
        self._watches_measures = False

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
        self._session.training.before_step_ends(self._record)

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._reduced, self._unclipped, self._is_open = [], set(), False
        result = original(*args, **kwargs)
        training = self._session.training
        self._is_open, self._is_scaled = training.is_in_full and not training.is_in_backward, True
        return result

    def _unscale(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_scaled = False
        return original(*args, **kwargs)

    def _collective(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_open and not torch.compiler.is_compiling():
            trained = self._reduced or [
                p for p in parameters(self._session) if gradient_of(p.value) is not None
            ]
            sizes = {p.value.numel() for p in trained}
            sent = [leaf.value for leaf in find_leaves((args, kwargs), torch.is_tensor)]
            # A loss or a norm that is reduced for the log is no gradient, nor a bucket of them.
            if sizes and max(map(torch.numel, sent), default=0) >= min(sizes - {1}, default=1):
                own = _whose(sent, trained) if self._unclipped else []
                self._unclipped -= {id(p.value) for p in own or trained}
                self._reduced = trained
                self._watch_measures()
        return original(*args, **kwargs)

    def _watch_measures(self) -> None:
        """Only now, since these functions are too common to wrap in every program."""
        for owner, name in () if self._watches_measures else _MEASURES:
            self._session.patches.wrap(owner, name, self._measure)
        self._watches_measures = True

    def _measure(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._reduced:
            given = [leaf.value for leaf in find_leaves(args[:1], torch.is_tensor)]
            fresh = [p for p in _whose(given, self._reduced) if id(p.value) not in self._unclipped]
            self._unclipped |= {id(p.value) for p in fresh}
            self._report(fresh)
        return original(*args, **kwargs)

    def _use(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._record()
        return original(*args, **kwargs)

    def _record(self) -> None:
        if torch.compiler.is_compiling():
            return
        reduced, self._reduced, self._is_open = self._reduced, [], False
        self._report([p for p in reduced if id(p.value) not in self._unclipped])

    def _report(self, reduced: Sequence[Weight]) -> None:
        gradients = [replace(p, value=gradient_of(p.value)) for p in reduced]
        # A program that updates its weights itself may have cleared them by now.
        if any(g.value is not None and local_part(g.value)[0].any() for g in gradients):
            if self._is_scaled:
                gradients = [replace(g, value=self._tensors.unscaled(g.value)) for g in gradients]
            self._session.training.gradients(gradients)


def _whose(tensors: Sequence[Any], trained: Sequence[Weight]) -> list[Weight]:
    """The parameters whose gradients these are, or views of."""
    places = {local_part(tensor)[0].data_ptr() for tensor in tensors if not tensor.is_sparse}
    dense = (p for p in trained if (g := gradient_of(p.value)) is not None and not g.is_sparse)
    return [p for p in dense if local_part(gradient_of(p.value))[0].data_ptr() in places]

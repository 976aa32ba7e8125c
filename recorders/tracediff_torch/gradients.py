"""Records what autograd differentiates, and the gradients that come of it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tracediff.recorder import Role, Session, Weight
from tracediff_torch.operations import unwatched
from tracediff_torch.tensors import TorchTensors, has_no_values


def hook_gradients(
    session: Session, tensors: TorchTensors, on_backward: Callable[[], None]
) -> None:
    # torch.func puts other tensors in the parameters' places, only for the length of a call.
    stand_ins = WeakIdKeyDictionary()

    def remember(weights: Sequence[Weight]) -> None:
        for weight in weights:
            if type(weight.value) is torch.Tensor and weight.role is Role.PARAMETER:
                stand_ins.setdefault(weight.value, [replace(weight, value=None)])

    def differentiate(
        outputs: Any, gradients: Callable[[Any], list[Weight]], run: Callable[[], Any]
    ) -> Any:
        on_backward()
        losses = _as_list(outputs)
        if not (session.is_open and losses and all(map(tensors.is_tensor, losses))):
            return run()
        # The compiler differentiates while it builds a backward graph, and may not say so.
        if torch.compiler.is_compiling() or any(map(has_no_values, losses)):
            return run()
        loss: Any = losses[0] if len(losses) == 1 else sum(x.detach().sum() for x in losses)
        is_outermost = not session.training.is_in_backward
        with session.unobserved:
            unscaled = tensors.unscaled(loss.detach())
        session.operations.stand_in(unscaled, loss)
        session.training.begin_backward(unscaled)
        scaled: list[Weight] = []
        found: list[Weight] = []
        try:
            with unwatched():
                result = run()
            if is_outermost and session.training.is_in_full:
                scaled = gradients(result)
                found = [replace(g, value=tensors.unscaled(g.value)) for g in scaled]
            return result
        finally:
            fed = session.training.end_backward(found)
            for own, seen in zip(scaled, found, strict=False):
                if id(seen.value) in fed:
                    own.value.data.copy_(fed[id(seen.value)] * tensors.loss_scale)

    def backward(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        def accumulated(_: None) -> list[Weight]:
            return [replace(p, value=gradient_of(p.value)) for p in parameters(session)]

        return differentiate(tensors, accumulated, lambda: original(tensors, *args, **kwargs))

    def grad(
        original: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        inputs = inputs if isinstance(inputs, torch.Tensor | dict) else _as_list(inputs)

        def named(gradients: Any) -> list[Weight]:
            return _named(session, stand_ins, _as_list(inputs), _as_list(gradients))

        # Guarded again here, since the caller's iterator is now used up.
        run = partial(original, outputs, inputs, *args, **kwargs)
        return session.guard.call(partial(differentiate, outputs, named), run)

    def scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        tensors.loss_scale = scaler.get_scale() if session.is_open else 1.0
        return scaled

    def update(original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        tensors.loss_scale = 1.0
        if scaler.is_enabled():
            session.training.skipped()
        return original(scaler, *args, **kwargs)

    session.calls.weight_listeners.append(remember)
    for owner, name, around in (
        (torch.autograd, "backward", backward),
        (torch.autograd, "grad", grad),
        (torch.amp.GradScaler, "scale", scale),
        (torch.amp.GradScaler, "update", update),
    ):
        session.patches.wrap(owner, name, torch._disable_dynamo(around))


def parameters(session: Session) -> list[Weight]:
    """The torch parameters of every model that has been called."""
    weights = session.calls.models.weights()
    return [w for w in weights if w.role is Role.PARAMETER and isinstance(w.value, torch.Tensor)]


def names_by_identity(session: Session) -> dict[int, list[Weight]]:
    """A tied parameter has several names."""
    names: dict[int, list[Weight]] = {}
    for parameter in parameters(session):
        names.setdefault(id(parameter.value), []).append(parameter)
    return names


def _named(
    session: Session, stand_ins: Any, inputs: Sequence[Any], gradients: Sequence[Any]
) -> list[Weight]:
    names = names_by_identity(session) | {id(tensor): name for tensor, name in stand_ins.items()}
    return [
        replace(name, value=gradient)
        for position, (tensor, gradient) in enumerate(zip(inputs, gradients, strict=True))
        for name in names.get(id(tensor), [Weight("", f"argument.{position}", None)])
    ]


def gradient_of(parameter: Any) -> Any:
    return parameter.grad if parameter.is_leaf else None


def _as_list(tensors: Any) -> list[Any]:
    if isinstance(tensors, dict):
        return list(tensors.values())
    is_single = isinstance(tensors, torch.Tensor | torch.autograd.graph.GradientEdge)
    return [tensors] if is_single else list(tensors)

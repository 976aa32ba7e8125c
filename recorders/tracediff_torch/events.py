"""Calls that cannot be recorded as they run, and so are listed, with copies of their tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tracediff.recorder import Launch, Modules, Session

Event = tuple[Any, ...]

# Inductor removes a clone. The copy would then be the program's own tensor, and being detached it
# would cut that tensor's gradient off. An operator that the compiler does not know is kept.
_OPERATORS = torch.library.Library("tracediff", "FRAGMENT")
_OPERATORS.define("copy(Tensor tensor) -> Tensor")
_OPERATORS.impl(
    "copy",
    lambda tensor: tensor.clone(memory_format=torch.contiguous_format),
    "CompositeExplicitAutograd",
)


class Player:
    """Records listed calls, once their copies have values."""

    def __init__(self, session: Session, kind: Modules, earlier_values: dict[int, Any]) -> None:
        self._session, self._kind = session, kind
        self._earlier_values = earlier_values
        self._entered: list[bool] = []
        self._log = session.log

    def play(self, events: list[Event]) -> None:
        for kind, *details in events:
            if kind == "buffer":
                self._earlier_values.setdefault(id(details[0]), details[1])
        try:
            self._play(events)
        finally:
            self._earlier_values.clear()

    def _play(self, events: list[Event]) -> None:
        calls, kernels = self._session.calls, self._session.kernels
        # Which call drew the random numbers is no longer known, so any of them may have.
        drew = calls.drew()
        for event in events:
            match event:
                case ("enter", module, args, kwargs):
                    self._entered.append(module is not calls.innermost)
                    if self._entered[-1]:
                        arguments = self._kind.arguments(module, args, kwargs)
                        calls.enter(self._kind, module, arguments, drew=drew and module.training)
                case ("exit", module, result):
                    if self._entered.pop():
                        if not self._entered:  # What follows must see what the call left.
                            self._earlier_values.clear()
                        calls.exit(result, drew=drew and module.training)
                case ("launch", launch, args, kwargs):
                    calls.enter(kernels, launch, kernels.arguments(launch, args, kwargs))
                case ("return", launch, args, kwargs, result):
                    calls.exit(result, left=kernels.arguments(launch, args, kwargs))
                case ("log", name, value, stage):
                    self._log(name, value, stage)


def list_call(
    events: list[Event], call: Callable[..., Any], module: Any, args: Any, kwargs: Any
) -> Any:
    for buffer in module._buffers.values():
        events.append(("buffer", buffer, copied(buffer)))
    events.append(("enter", module, copied(args), copied(kwargs)))
    result = call(*args, **kwargs)
    events.append(("exit", module, copied(result)))
    return result


def list_launch(
    events: list[Event], call: Callable[..., Any], launch: Launch, args: Any, kwargs: Any
) -> Any:
    events.append(("launch", launch, copied(args), copied(kwargs)))
    result = call(*args, **kwargs)
    events.append(("return", launch, copied(args), copied(kwargs), copied(result)))
    return result


def copied(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, _copy_of, tree)


def _copy_of(tensor: Any) -> Any:
    # A subclass, such as a distributed tensor, would not know the operator.
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return torch.ops.tracediff.copy(tensor.detach()) if is_plain else tensor.detach().clone()

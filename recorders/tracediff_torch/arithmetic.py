"""Passes PyTorch's kernels, forward and backward, through an experiment's arithmetic."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tracediff.recorder import Session, Tensors

_ABOUT_BYTES = ("empty", "view", "set_", "resize")
"""These give memory a type, as when a file is read. Another type would misread it."""


class Experiment(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, session: Session, tensors: Tensors) -> None:
        super().__init__()
        self._session, self._tensors = session, tensors

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import the compiler, which is off in an experiment.

    def enter_this_thread(self, *_: object) -> None:
        if self not in (modes := _get_current_dispatch_mode_stack()):
            _restack([self, *modes])  # The program's own each take the top one off when they end.

    def leave_this_thread(self) -> None:
        _restack([mode for mode in _get_current_dispatch_mode_stack() if mode is not self])

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if types or not _computes(op):
            return op(*args, **kwargs)
        given = dict(zip(_argument_names(op), args, strict=False)) | dict(kwargs)
        changed = (given.get(name) for name in _written_names(op))
        written = [x for item in changed for x in (item if isinstance(item, list) else [item])]
        # Autograd insists that a gradient has its tensor's type. A recomputation is no gradient.
        is_gradient = torch._C._current_graph_task_id() >= 0 and not torch.is_grad_enabled()
        is_cast = op is torch.ops.aten._to_copy.default
        return self._session.arithmetic.run(
            self._tensors,
            op,
            args,
            kwargs,
            written=[tensor for tensor in written if tensor is not None],
            keeps_type=is_gradient and is_cast,
            has_half_kernel=torch.Tag.nondeterministic_seeded not in op.tags,
        )


def _restack(modes: Sequence[Any]) -> None:
    for _ in _get_current_dispatch_mode_stack():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


@cache
def _computes(op: Any) -> bool:
    """A view computes nothing. Under inference mode a cast is declared to be one."""
    if not isinstance(op, torch._ops.OpOverload) or torch.Tag.inplace_view in op.tags:
        return False
    name = op.overloadpacket.__name__
    return name == "to" or not (op.is_view or name.startswith(_ABOUT_BYTES))


@cache
def _argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@cache
def _written_names(op: Any) -> list[str]:
    arguments = op._schema.arguments
    return [x.name for x in arguments if x.alias_info and x.alias_info.is_write]


def hook_arithmetic(session: Session, tensors: Tensors) -> None:
    experiment = Experiment(session, tensors)

    def trace(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """TorchScript's tracer loses track of a tensor that has been through a dispatch mode."""
        experiment.leave_this_thread()
        try:
            return original(*args, **kwargs)
        finally:
            experiment.enter_this_thread()

    experiment.enter_this_thread()
    for name in ("trace", "trace_module", "_get_trace_graph"):
        session.patches.wrap(torch.jit, name, trace)
    session.patches.on_undo(experiment.leave_this_thread)
    session.calls.weight_listeners.append(experiment.enter_this_thread)

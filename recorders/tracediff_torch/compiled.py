"""Recording under torch.compile, with the code still compiled.

While the compiler traces a module call, the hook only appends copies of its tensors to a list. The
compiler turns that into extra outputs, and the list is played into the session afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tracediff.capture.describe import named_arguments
from tracediff.capture.recorder import Modules
from tracediff.capture.session import Session

_FUSION_NOTE = (
    "the model ran under torch.compile; recording keeps tensors that the compiler would have "
    "fused away, which can change half-precision rounding"
)


def install(session: Session) -> None:
    from torch._dynamo import eval_frame

    # Code compiled before has no hooks in it, and code compiled now must not keep them.
    torch.compiler.reset()
    session.patches.on_undo(torch.compiler.reset)
    # One function serves every module, so compiling it alone would soon hit the recompile limit.
    eval_frame.skip_code(torch.nn.Module.__call__.__code__)


class CompiledEvents:
    def __init__(self, session: Session, kind: Modules) -> None:
        self._session = session
        self._kind = kind
        self._pending: list[tuple[Any, ...]] = []
        self._entered: list[bool] = []
        self._log = session.log
        session.patches.set(session, "log", self._trace_log)
        session.patches.on_undo(self._pending.clear)

    def trace_call(self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        if not self._session.patches.active:
            return call(module, *args, **kwargs)
        self._pending.append(("enter", module, _copy(args), _copy(kwargs)))
        result = call(module, *args, **kwargs)
        self._pending.append(("exit", module, _copy(result)))
        return result

    def replay(self) -> None:
        """Record what compiled code has left in the list."""
        if not self._pending:
            return
        events = self._pending[:]
        self._pending.clear()
        calls = self._session.calls
        self._session.note(_FUSION_NOTE)
        if self._session.options.activation_grads:
            self._session.note("gradients of activations are not captured inside torch.compile")
        # Which call drew the random numbers is no longer known, so any of them may have.
        drew = calls.drew()
        for event in events:
            match event:
                case ("enter", module, args, kwargs):
                    self._entered.append(module is not calls.innermost)
                    if self._entered[-1]:
                        arguments = named_arguments(self._kind.forward(module), args, kwargs)
                        calls.enter(self._kind, module, arguments, drew=drew and module.training)
                case ("exit", module, result):
                    if self._entered.pop():
                        calls.exit(result, drew=drew and module.training)
                case ("log", name, value, stage):
                    self._log(name, value, stage)

    def _trace_log(self, name: str, value: Any, stage: str) -> None:
        if torch.compiler.is_dynamo_compiling():
            self._pending.append(("log", name, _copy(value), stage))
        else:
            self._log(name, value, stage)


def _copy(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)

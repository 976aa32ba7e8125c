"""Recording under torch.compile, with the code still compiled.

While the compiler traces a module call, the hook only appends copies of its tensors to a list. The
compiler turns that into extra outputs, and the list is played into the session afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.utils._pytree import tree_map_only

from tracediff.recorder import Launch, Modules, Session
from tracediff_torch import subgraphs
from tracediff_torch.operations import stop_watching

Event = tuple[Any, ...]

_ON_ENTRY = "_is_skip_guard_eval_unsafe_stance"
_FUSION_NOTE = (
    "the model ran under torch.compile; recording keeps tensors that the compiler would have "
    "fused away, which can change half-precision rounding. Its operations are hidden, so blame "
    "goes to a module and not to a line"
)

# Inductor removes a clone. The copy would then be the program's own tensor, and being detached it
# would cut that tensor's gradient off. An operator that the compiler does not know is kept.
_OPERATORS = torch.library.Library("tracediff", "FRAGMENT")
_OPERATORS.define("copy(Tensor tensor) -> Tensor")
_OPERATORS.impl(
    "copy",
    lambda tensor: tensor.clone(memory_format=torch.contiguous_format),
    "CompositeExplicitAutograd",
)


def install(session: Session) -> None:
    from torch._dynamo import eval_frame, utils
    from torch._dynamo.variables import nn_module

    # The compiler goes round a Module.__call__ that it takes to be torch's own, and it takes
    # whichever one it found when it was imported.
    hooked: Any = torch.nn.Module.__call__
    for home in (utils, nn_module):
        if hasattr(home, "unpatched_nn_module_call") and home.unpatched_nn_module_call is hooked:
            home.unpatched_nn_module_call = hooked.__wrapped__
    # Code compiled before has no hooks in it, and code compiled now must not keep them.
    torch.compiler.reset()
    session.patches.on_undo(torch.compiler.reset)
    if session.is_replay:
        stance = torch.compiler.set_stance("force_eager")
        session.patches.on_undo(lambda: stance.__exit__(None, None, None))
    subgraphs.open_checkpoints(session)
    # One function serves every module, so compiling it alone would soon hit the recompile limit.
    eval_frame.skip_code(hooked.__code__)
    eval_frame.skip_code(torch.autograd.backward.__code__)

    def entering(original: Callable[[], bool]) -> bool:
        stop_watching()
        session.deliver(lambda: None)
        return original()

    # The list must be empty whenever compiled code starts, or that code is compiled again. This is
    # the one function that every compiled function calls first, and nothing else calls.
    if hasattr(eval_frame, _ON_ENTRY):
        session.patches.wrap(eval_frame, _ON_ENTRY, entering)


class CompiledEvents:
    def __init__(self, session: Session, kind: Modules, earlier_values: dict[int, Any]) -> None:
        self._session = session
        self._kind = kind
        self._earlier_values = earlier_values
        self._pending: list[Event] = []
        self.graph_events: list[Event] | None = None
        """Where events go while a CUDA graph is captured."""
        self._entered: list[bool] = []
        self._log = session.log
        session.patches.set(session, "log", self._trace_log)
        session.patches.on_undo(self._pending.clear)

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def trace_call(self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        if not (self._session.patches.active and subgraphs.may_append()):
            return call(module, *args, **kwargs)
        return list_call(self._pending, partial(call, module), module, args, kwargs)

    def trace_kernel(self, launch: Launch, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not subgraphs.may_append():
            return call(*args, **kwargs)
        return list_launch(self._pending, call, launch, args, kwargs)

    @contextmanager
    def diverted(self) -> Iterator[list[Event]]:
        self.graph_events = []
        try:
            yield self.graph_events
            self.flush()
        finally:
            self.graph_events = None

    def resume(self, compiler: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the program's own code, with the compiler watching it as before."""
        set_eval_frame(compiler)
        try:
            return call(*args, **kwargs)
        finally:
            set_eval_frame(None)
            with self._session.guard:
                self.flush()

    def flush(self) -> None:
        """Record what compiled code has left in the list."""
        while subgraphs.skipped:
            self._session.note(
                f"calls inside a compiled {subgraphs.skipped.pop()} were not captured"
            )
        if not self._pending:
            return
        events = self._pending[:]
        self._pending.clear()
        if self.graph_events is not None:
            self.graph_events += events
            return
        self._session.note(_FUSION_NOTE)
        if self._session.options.activation_grads:
            self._session.note("gradients of activations are not captured inside torch.compile")
        self.play(events)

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

    def _trace_log(self, name: str, value: Any, stage: str) -> None:
        if torch.compiler.is_dynamo_compiling():
            if subgraphs.may_append():
                self._pending.append(("log", name, _copy(value), stage))
        elif self.graph_events is not None:
            self.flush()
            self.graph_events.append(("log", name, _copy(value), stage))
        else:
            self._log(name, value, stage)


def list_call(
    events: list[Event], call: Callable[..., Any], module: Any, args: Any, kwargs: Any
) -> Any:
    for buffer in module._buffers.values():
        events.append(("buffer", buffer, _copy(buffer)))
    events.append(("enter", module, _copy(args), _copy(kwargs)))
    result = call(*args, **kwargs)
    events.append(("exit", module, _copy(result)))
    return result


def list_launch(
    events: list[Event], call: Callable[..., Any], launch: Launch, args: Any, kwargs: Any
) -> Any:
    events.append(("launch", launch, _copy(args), _copy(kwargs)))
    result = call(*args, **kwargs)
    events.append(("return", launch, _copy(args), _copy(kwargs), _copy(result)))
    return result


def _copy(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, _copy_of, tree)


def _copy_of(tensor: Any) -> Any:
    # A subclass, such as a distributed tensor, would not know the operator.
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return torch.ops.tracediff.copy(tensor.detach()) if is_plain else tensor.detach().clone()

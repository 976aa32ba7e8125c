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

from tracediff.recorder import Launch, Session
from tracediff_torch import subgraphs
from tracediff_torch.events import Event, Player, copied, list_call, list_launch
from tracediff_torch.operations import stop_watching

_ON_ENTRY = "_is_skip_guard_eval_unsafe_stance"
_FUSION_NOTE = (
    "the model ran under torch.compile; recording keeps tensors that the compiler would have "
    "fused away, which can change half-precision rounding. Its operations are hidden, so blame "
    "goes to a module and not to a line"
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
    if session.is_replay or session.arithmetic.is_changed:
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
    def __init__(self, session: Session, player: Player) -> None:
        self._session, self._player = session, player
        self._pending: list[Event] = []
        self.graph_events: list[Event] | None = None
        """Where events go while a CUDA graph is captured."""
        self.eager_logs = 0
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
        self._player.play(events)

    def _trace_log(self, name: str, value: Any, stage: str) -> None:
        if torch.compiler.is_dynamo_compiling():
            if subgraphs.may_append():
                self._pending.append(("log", name, copied(value), stage))
        elif self.graph_events is not None:
            self.flush()
            self.graph_events.append(("log", name, copied(value), stage))
        else:
            self.eager_logs += 1
            self._log(name, value, stage)

"""Recording through CUDA graphs, in whose runs no Python runs.

While a graph is captured, a copy to the host would break it. So each call only copies its tensors
on the device, as under torch.compile. Those copies are part of the graph, and every run fills them.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from tracediff.recorder import Session, TracediffError, frames
from tracediff_torch.compiled import CompiledEvents
from tracediff_torch.events import Event, Player

_NOTE = "the model ran in a CUDA graph, so blame goes to a module and not to a line"
_TRAINS = "training inside a CUDA graph cannot be recorded. Record with CUDA graphs turned off"
_UNSEEN = (
    "a CUDA graph ran that calls no module or kernel, or was captured before the recording began. "
    "Give its results to tracediff.log, or record with CUDA graphs turned off"
)
_CANNOT_FEED = "a CUDA graph cannot be fed. Replay with CUDA graphs turned off."


class GraphCaptures:
    def __init__(self, session: Session, compiled: CompiledEvents, player: Player) -> None:
        self._session, self._compiled, self._player = session, compiled, player
        self._pause = ExitStack()
        self._has_backward = False
        self._logs_before_unseen: int | None = None
        self._training: WeakSet[Any] = WeakSet()
        self._events: WeakKeyDictionary[Any, list[Event]] = WeakKeyDictionary()
        self._torchs_own: WeakSet[Any] = WeakSet()
        """Those that hand their results back through calls which are recorded anyway."""

    def install(self) -> None:
        patches, graph = self._session.patches, torch.cuda.CUDAGraph
        patches.wrap(graph, "capture_begin", self._begin)
        patches.wrap(graph, "capture_end", self._end)
        patches.wrap(graph, "replay", self._run)
        patches.wrap(torch.cuda, "make_graphed_callables", self._warm_up)
        self._session.before_finish.append(self._check_unseen)

    def notice_backward(self) -> None:
        self._has_backward = True

    def _begin(
        self, original: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        session = self._session
        if session.is_replay:
            raise TracediffError(_CANNOT_FEED)
        is_torchs = session.paused.depth or _is_inside_inductor()
        self._compiled.flush()
        original(graph, *args, **kwargs)
        self._has_backward = False
        self._pause.enter_context(session.paused)
        self._pause.enter_context(session.unobserved)
        if is_torchs:
            self._torchs_own.add(graph)
        else:
            self._events[graph] = self._pause.enter_context(self._compiled.diverted())

    def _end(self, original: Callable[..., Any], graph: Any) -> None:
        with self._pause:
            original(graph)
        if self._has_backward:
            self._training.add(graph)

    def _run(self, original: Callable[..., Any], graph: Any) -> None:
        original(graph)
        session = self._session
        if graph in self._torchs_own or not session.is_open:
            return
        is_outermost = session.calls.innermost is None and not session.training.is_in_backward
        if graph in self._training:
            if is_outermost:  # Whatever came next would be taken for an earlier step.
                raise TracediffError(_TRAINS)
        elif events := self._events.get(graph):
            self._compiled.flush()
            session.note(_NOTE)
            self._player.play(events)
        elif is_outermost:
            self._logs_before_unseen = self._compiled.eager_logs

    def _check_unseen(self) -> None:
        if self._logs_before_unseen == self._compiled.eager_logs:
            raise TracediffError(_UNSEEN)

    def _warm_up(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Its runs and backward passes are not the program's."""
        with self._session.paused, self._session.unobserved:
            return original(*args, **kwargs)


def _is_inside_inductor() -> bool:
    return any(f.f_globals.get("__name__", "").startswith("torch._inductor") for f in frames())

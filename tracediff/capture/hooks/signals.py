"""Tells the errors of the program's signal handlers from those of the hooks that they interrupt."""

import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from tracediff.capture.hooks.guard import Guard
from tracediff.capture.hooks.patches import Patches


@dataclass(frozen=True)
class _Handler:
    """Stands in for a handler of the program's."""

    own: Callable[[int, FrameType | None], object]
    guard: Guard

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.guard.run_signal_handler(self.own, number, frame)


def hook_signals(patches: Patches, guard: Guard) -> None:
    """The program goes on seeing its own handlers."""
    install, installed = signal.signal, signal.getsignal

    def stand_in(handler: Any) -> Any:
        is_own = callable(handler) and handler is not signal.default_int_handler
        return _Handler(handler, guard) if is_own else handler

    def swap_all(change: Callable[[Any], Any]) -> None:
        if threading.current_thread() is threading.main_thread():  # No other may set a handler.
            for number in signal.valid_signals():
                if (changed := change(handler := installed(number))) is not handler:
                    install(number, changed)

    def set_handler(original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
        return _own(original(signalnum, stand_in(handler)))

    swap_all(stand_in)
    patches.on_undo(lambda: swap_all(_own))
    patches.wrap(signal, "signal", set_handler)
    patches.wrap(signal, "getsignal", lambda original, signalnum: _own(original(signalnum)))


def _own(handler: Any) -> Any:
    return handler.own if type(handler) is _Handler else handler

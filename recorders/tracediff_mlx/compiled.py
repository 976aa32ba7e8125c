"""Recording under mx.compile.

Arrays inside a compiled function cannot be read. So compilation is off outside modules, where a
compiled function is usually a whole model or training step. It is on inside modules, where one is
usually a fused activation that must round as it always does.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from typing import Any

import mlx.core as mx

from tracediff.recorder import Session

_FUSION_NOTE = "functions that call the model ran without mx.compile, so that it could be recorded"


@dataclass
class _Compilation:
    """MLX has one switch for the process, and no way to read it."""

    wanted: bool = "MLX_DISABLE_COMPILE" not in os.environ
    open_functions: int = 0


_state = _Compilation()
# In a dict, because a function that is a global of a module is replaced when it is wrapped.
_SWITCH = {True: mx.enable_compile, False: mx.disable_compile}


def hook_compile(session: Session) -> None:
    def compile(original: Callable[..., Any], fun: Any, *args: Any, **kwargs: Any) -> Any:
        @wraps(fun)
        def counted(*args: Any, **kwargs: Any) -> Any:
            _state.open_functions += 1
            try:
                return fun(*args, **kwargs)
            finally:
                _state.open_functions -= 1

        return original(counted if callable(fun) else fun, *args, **kwargs)

    def run_kernel(original: Callable[..., Any], *args: Any) -> Any:
        with compiling_inside_model(session) if session.calls.innermost is None else nullcontext():
            return original(*args)

    session.patches.wrap(session.kernels, "run", run_kernel)
    session.patches.wrap(mx, "compile", compile)
    session.patches.wrap(mx, "enable_compile", lambda _: setattr(_state, "wanted", True))
    session.patches.wrap(mx, "disable_compile", lambda _: setattr(_state, "wanted", False))
    _SWITCH[False]()
    session.patches.on_undo(_restore)


@contextmanager
def compiling_inside_model(session: Session) -> Iterator[None]:
    if _state.open_functions:
        session.note(_FUSION_NOTE)
    _restore()
    try:
        yield
    finally:
        _SWITCH[_state.wanted and not session.is_open]()


def _restore() -> None:
    _SWITCH[_state.wanted]()

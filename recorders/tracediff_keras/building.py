"""Keeps out of the trace the runs that only find shapes or create weights."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from keras.src import backend
from keras.src.backend.common.stateless_scope import in_stateless_scope

from tracediff.recorder import Session, frames


class _Thread(threading.local):
    depth = 0


class Building:
    def __init__(self, session: Session) -> None:
        self._session, self._thread = session, _Thread()
        session.patches.wrap(backend, "compute_output_spec", self._find_shapes)

    @property
    def is_running(self) -> bool:
        return bool(self._thread.depth)

    def is_dry_run(self, model: Any) -> bool:
        """On JAX, `predict` first runs a model with any unbuilt layer, and drops the result."""
        if not in_stateless_scope():
            return False
        methods = (f for f in frames() if f.f_code.co_name in ("predict", "predict_step"))
        nearest = next((f for f in methods if f.f_locals.get("self") is model), None)
        return nearest is not None and nearest.f_code.co_name == "predict" and _is_of_keras(nearest)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        session, is_outermost = self._session, not self.is_running
        self._thread.depth += 1
        try:
            if is_outermost:
                with session.ignoring_logs(), session.unobserved:
                    yield
            else:
                yield
        finally:
            self._thread.depth -= 1

    def _find_shapes(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.unrecorded():
            return original(*args, **kwargs)


def _is_of_keras(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("keras.")

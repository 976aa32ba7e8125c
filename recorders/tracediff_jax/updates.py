"""Records the weights that `apply_updates` returns, in optax and in Equinox."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tracediff.capture.session import Session
from tracediff_jax.trees import parameters_in


class _Optimizing(threading.local):
    """Optimizers are made of other optimizers, and only the outermost one counts."""

    now = False

    @contextmanager
    def inside(self) -> Iterator[None]:
        before, self.now = self.now, True
        try:
            yield
        finally:
            self.now = before


optimizing = _Optimizing()


def hook_apply_updates(session: Session, library: Any) -> None:
    def apply_updates(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        after = original(*args, **kwargs)
        if not optimizing.now:
            before = args[0] if args else kwargs.get("params", kwargs.get("model"))
            session.training.parameters(session.functional.named(parameters_in(before)))
            session.training.updated(session.functional.named(parameters_in(after)))
        return after

    session.patches.wrap(library, "apply_updates", apply_updates)

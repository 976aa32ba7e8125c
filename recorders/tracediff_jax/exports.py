"""Keeps the recording out of what `jax.export` writes, which can hold no callback."""

from collections.abc import Callable
from typing import Any

import jax
import jax.export

from tracediff.recorder import Session


def hook_exports(session: Session) -> None:
    def unrecorded(exporting: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        session.note("a function that was exported runs without being recorded")
        # JAX remembers how it traced a function, be it with callbacks or without.
        jax.clear_caches()
        try:
            with session.paused, jax.disable_jit(False):
                return exporting(*args, **kwargs)
        finally:
            jax.clear_caches()

    def export(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return session.patches.wrapper(original(*args, **kwargs), unrecorded)

    session.patches.wrap(jax.export, "export", export)

"""Records the weights that `apply_updates` returns, in optax and in Equinox."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tracediff.recorder import Session, Weight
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
        if optimizing.now:
            return original(*args, **kwargs)
        args, kwargs = starting_from_given(session, args, kwargs)
        after = original(*args, **kwargs)
        session.training.parameters(_named(session, _parameters(args, kwargs)))
        return session.replaced(after, session.training.updated(_named(session, after)))

    session.patches.wrap(library, "apply_updates", apply_updates)


def starting_from_given(session: Session, args: Any, kwargs: Any) -> Any:
    """A replay gives a model other weights for one call only, and so must tell the optimizer."""
    if not session.is_replay:
        return args, kwargs
    weights = _named(session, _parameters(args, kwargs))
    return session.replaced((args, kwargs), session.training.given(weights))


def _parameters(args: Any, kwargs: Any) -> Any:
    return args[0] if args else kwargs.get("params", kwargs.get("model"))


def _named(session: Session, tree: Any) -> list[Weight]:
    return session.functional.named(parameters_in(tree))

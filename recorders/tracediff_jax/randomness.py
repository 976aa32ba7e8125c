"""Marks the tensors that follow a random draw, and turns Flax's attention dropout off."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import jax

from tracediff.recorder import Session, Tensors

_NOT_DRAWS = {"clone", "fold_in", "split"}


class _Thread(threading.local):
    drawing = False


def hook_draws(session: Session, tensors: Tensors) -> None:
    """A draw is reported when it is run, because linen traces initializers that it never runs."""
    thread = _Thread()

    def draw(original: Callable[..., Any], key: Any, *args: Any, **kwargs: Any) -> Any:
        if thread.drawing:
            return original(key, *args, **kwargs)
        thread.drawing = True  # Samplers call each other.
        try:
            with session.unobserved:
                sample = original(key, *args, **kwargs)
        finally:
            thread.drawing = False
        session.operations.add(
            tensors, inspect.unwrap(original).__name__, args, kwargs, sample, draw=""
        )
        if session.calls.innermost is not None:
            # Depending on the key keeps the report inside a loop.
            session.calls.drawn(jax.random.key_data(key))
        return sample

    keyed = (name for name, function in vars(jax.random).items() if _takes_key(function))
    for name in set(keyed) - _NOT_DRAWS:
        session.patches.wrap(jax.random, name, draw)


def disable_attention_dropout(session: Session, attention: Any) -> None:
    """`attention` is the module of linen or NNX that holds the attention functions."""

    def weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments["deterministic"] = True
        return original(*bound.args, **bound.kwargs)

    session.patches.wrap(attention, "dot_product_attention_weights", weights)


def _takes_key(function: Any) -> bool:
    return inspect.isfunction(function) and [*inspect.signature(function).parameters][:1] == ["key"]

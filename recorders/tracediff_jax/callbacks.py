"""Carries values out of traced code, in the order in which the program computes them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether the running code is inside jit, grad, vmap or another transformation."""
    return bool(get_opaque_trace_state() != _TOP_LEVEL)


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def when_computed(action: Callable[[Sequence[Any]], None], values: Sequence[Any]) -> None:
    """Call `action(values)` each time that the code now being traced is run."""
    traced = [value for value in values if is_traced(value)]
    # The compiled code outlives this trace, so it must keep no tracer.
    constants = {i: _frozen(value) for i, value in enumerate(values) if not is_traced(value)}
    count = len(values)

    def receive(*computed: Any) -> None:
        given = iter(computed)
        action([constants[i] if i in constants else next(given) for i in range(count)])

    def send(*arrays: Any) -> None:
        jax.debug.callback(receive, *arrays, ordered=True)

    def send_batch(_size: int, _batched: Sequence[bool], *arrays: Any) -> tuple[None, None]:
        return tap(*arrays), None

    # On its own, a callback runs once for each example of a vmap, and again under remat.
    tap = jax.custom_batching.custom_vmap(send)
    tap.def_vmap(send_batch)
    tap(*jax.lax.stop_gradient(traced))


def _frozen(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value

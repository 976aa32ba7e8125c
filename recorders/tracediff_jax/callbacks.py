"""Carries values out of traced code, in the order in which the program computes them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax._src import callback, debugging, effects
from jax._src.interpreters import partial_eval
from jax.experimental import io_callback
from jax.extend.core import find_top_trace, get_opaque_trace_state

from tracediff.recorder import Guard, Patches, is_a

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


NO_CALLBACKS = (
    "this back end of JAX cannot hand values out of compiled code. Record with JAX_DISABLE_JIT=1, "
    "and with cpu last in JAX_PLATFORMS if that is set"
)


def keep_cpu_platform() -> None:
    """A callback gets its values on the CPU's device. As the last platform, that is no default."""
    platforms = jax.config.jax_platforms
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def has_callbacks() -> bool:
    """Neuron has none. Without jit nothing is compiled, so none is needed."""

    def calling_back(value: Any) -> None:
        jax.debug.callback(id, value)

    try:
        jax.local_devices(backend="cpu")
        if not jax.config.jax_disable_jit:
            with jax.core.eval_context():
                jax.jit(calling_back).lower(0.0)
    except (RuntimeError, ValueError):
        return False
    return True


def is_tracing() -> bool:
    """Whether the running code is inside jit, grad, vmap or another transformation."""
    return bool(get_opaque_trace_state() != _TOP_LEVEL)


def is_per_device() -> bool:
    """Whether the running code is inside pmap or shard_map, where each device has a part."""
    return jax.device_count() > 1 and bool(jax.sharding.get_abstract_mesh().manual_axes)


def is_traced(value: object) -> bool:
    return is_a(value, jax.core.Tracer)


def is_in_scope(tracer: Any) -> bool:
    """Whether it is of the running trace, or of one that only vmap or grad lies between."""
    trace = find_top_trace(())
    while trace is not tracer._trace and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        if (trace := getattr(trace, "parent_trace", None)) is None:
            return False
    return trace is tracer._trace


def when_computed(
    action: Callable[[Sequence[Any], Mapping[int, Any]], None],
    values: Sequence[Any],
    anchors: Iterable[Any],
    guard: Guard,
) -> None:
    """Call `action` with the values, and their shardings by id, whenever the traced code is run.

    JAX moves what is the same in every iteration out of a loop. Depending on `anchors` keeps it in.
    """
    # A tracer of an outer trace would be left behind in the cache of this one.
    current = find_top_trace(())
    anchors = [anchor for anchor in anchors if is_traced(anchor) and anchor._trace is current]
    traced = [value for value in values if is_traced(value)]
    # The compiled code outlives this trace, so it must keep no tracer.
    constants = {i: _frozen(value) for i, value in enumerate(values) if not is_traced(value)}
    count = len(values)

    def receive(shardings: Mapping[int, Any], *computed: Any) -> None:
        with guard:
            given = iter(computed)
            filled = [constants[i] if i in constants else next(given) for i in range(count)]
            action(filled, {id(computed[i]): sharding for i, sharding in shardings.items()})

    def send(arrays: Sequence[Any], _anchors: Sequence[Any]) -> None:
        if jax.default_backend() == "gpu":
            # XLA would fuse a slice with the callback that takes it, and then abort on the token.
            arrays = jax.lax.optimization_barrier(arrays)
        if jax.device_count() == 1:
            jax.debug.callback(partial(receive, {}), *arrays, ordered=True)
        else:
            shardings: dict[int, Any] = {}
            for i, array in enumerate(arrays):
                # Outside jit this may be run on a NumPy value, whose copy is JAX's own.
                own = jax.numpy.copy(array)
                jax.debug.inspect_array_sharding(own, callback=partial(shardings.__setitem__, i))
            # Only this kind keeps its order in a program that is split over several devices.
            io_callback(partial(receive, shardings), None, *arrays, ordered=True)

    def send_batch(_size: int, _batched: Any, *batches: Any) -> tuple[None, None]:
        return tap(*batches), None

    # On its own, a callback runs once for each example of a vmap, and again under remat.
    tap = jax.custom_batching.custom_vmap(send)
    tap.def_vmap(send_batch)
    tap(*jax.lax.stop_gradient((traced, anchors)))


def allow_callbacks_in_derivatives(patches: Patches) -> None:
    """Let an I/O callback go wherever a debug callback may. The custom_vmap makes that safe."""
    for allowed in (
        effects.remat_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        patches.set(allowed, "_effect_types", allowed._effect_types | {callback.OrderedIOEffect})


@contextmanager
def callbacks_as_dead_code() -> Iterator[None]:
    """Let dead-code elimination take callbacks out, where it only asks what depends on what."""
    removable = partial_eval.dceable_effects
    kept = removable._effect_types
    removable._effect_types = kept | {callback.OrderedIOEffect, debugging.OrderedDebugEffect}
    try:
        yield
    finally:
        removable._effect_types = kept


def _frozen(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value

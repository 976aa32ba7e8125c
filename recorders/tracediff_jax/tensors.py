"""JAX's arrays, copied to the host bit for bit."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tracediff.recorder import Array, HostTensor, Session, Tensors, TracediffError, UnreadableError
from tracediff_jax.callbacks import (
    NO_CALLBACKS,
    has_callbacks,
    is_in_scope,
    is_per_device,
    is_traced,
    is_tracing,
    when_computed,
)
from tracediff_jax.precision import Products
from tracediff_jax.shardings import with_placement
from tracediff_jax.trees import is_array, replace_arrays

_FUSION_NOTE = (
    "the program ran compiled by XLA; recording keeps tensors that the compiler would have "
    "fused away, which can change rounding"
)


class JaxTensors(Tensors):
    immutable = True

    def __init__(self, session: Session) -> None:
        self._session = session
        self._products = Products(session.note)
        self._has_callbacks = cache(has_callbacks)
        self._gathered: Mapping[int, Any] = {}
        """By id, the shardings that compiled code had for the arrays now being recorded."""

    def is_tensor(self, value: object) -> bool:
        return is_array(value) and isinstance(value, jax.Array)

    def dtype(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def to_host(self, tensor: Any) -> HostTensor:
        try:
            whole = HostTensor.of(np.asarray(tensor))
            if len(tensor.sharding.device_set) > 1:
                shards = {shard.device: shard.data for shard in tensor.addressable_shards}
                return with_placement(whole, tensor.sharding, shards)
            sharding = self._gathered.get(id(tensor))
            return whole if sharding is None else with_placement(whole, sharding, {})
        except (RuntimeError, TypeError) as error:
            first_line = str(error).partition("\n")[0]
            raise UnreadableError(f"a JAX array has no bits: {first_line}") from None

    def environment(self) -> Mapping[str, Any]:
        return {
            "jax": jax.__version__,
            "jax_devices": sorted({device.device_kind for device in jax.local_devices()}),
            "jax_enable_x64": jax.config.jax_enable_x64,
            "jax_default_matmul_precision": jax.config.jax_default_matmul_precision,
        }

    def products(self, inputs: Sequence[Any], weights: Sequence[Any]) -> str:
        return self._products.of([*inputs, *weights])

    def use_true_float32(self) -> None:
        jax.config.update("jax_default_matmul_precision", "highest")

    def watch_gradient(self, tensor: Any, receive: Callable[[Any], Any]) -> Any:
        # A custom_vjp forbids forward mode, so it is used only under a recorded gradient.
        differentiated = self._session.functional.is_differentiating and is_traced(tensor)
        if not (differentiated and jnp.issubdtype(tensor.dtype, jnp.inexact)):
            return None

        def backward(_: None, gradient: Any) -> tuple[Any]:
            return (receive(gradient).astype(gradient.dtype),)

        identity = jax.custom_vjp(lambda value: value)
        identity.defvjp(lambda value: (value, None), backward)
        return identity(tensor)

    def substitute(self, tensor: Any, values: Array, where: Array | None) -> Any:
        if not is_traced(tensor) and tensor.shape != values.shape:
            return jnp.asarray(values).astype(tensor.dtype)
        given = _filled(jax.lax.stop_gradient(tensor), values, where)
        if not jnp.issubdtype(tensor.dtype, jnp.inexact):
            return given
        swap = jax.custom_jvp(lambda _own, given: given)
        swap.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
        return swap(tensor, given)

    def convert(self, tensor: Any, dtype: str) -> Any:
        return tensor.astype(dtype)

    def wider_type(self, argument: object) -> Any:
        if not isinstance(argument, str | type | np.dtype):
            return None
        name = getattr(argument, "__name__", str(argument))
        return jnp.float32 if name in ("bfloat16", "float16") else None

    def with_bits(self, tensor: Any, change: Callable[[Any], Any]) -> Any:
        forward, both_ways = _with_bits(change)
        # A custom_vjp forbids forward mode, so it is used only under a recorded gradient.
        return (both_ways if self._session.functional.depth else forward)(tensor)

    def can_sample(self, tensor: Any) -> bool:
        if is_traced(tensor):
            return bool(jax.device_count() == 1)
        return not tensor.is_deleted() and len(tensor.sharding.device_set) == 1

    def part(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        if not is_traced(tensor):
            return np.array(np.asarray(tensor)[index])
        return tensor[index] if any(axis.step > 1 for axis in index) else tensor

    def is_traced(self, tensor: Any) -> bool:
        return is_traced(tensor)

    def is_stale(self, value: object) -> bool:
        return is_traced(value) and not is_in_scope(value)

    def replace_in(self, tree: Any, replacements: Mapping[int, Any]) -> Any:
        return replace_arrays(tree, replacements)

    def random_state(self) -> object:
        return None  # JAX has none. See `hook_draws`.

    def defer(self, action: Callable[[Sequence[Any]], None], values: Sequence[Any]) -> bool:
        jax.effects_barrier()
        if not is_tracing():
            return False
        if not self._has_callbacks():
            self._session.guard.contains(TracediffError(NO_CALLBACKS))
            return True
        if is_per_device():
            self._session.note("what ran inside jax.pmap or shard_map was not captured")
            return True
        is_compiled = False

        def run(computed: Sequence[Any], shardings: Mapping[int, Any]) -> None:
            if is_compiled:
                self._session.note(_FUSION_NOTE)
            self._gathered = shardings
            try:
                action(computed)
            finally:
                self._gathered = {}

        when_computed(run, values, self._session.calls.open_inputs(), self._session.guard)
        # Under grad or vmap alone, the action has run by now.
        is_compiled = True
        return True


@cache
def _with_bits(change: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Two functions that change a tensor's bits. The second changes its gradient's too."""

    def changed(value: Any) -> Any:
        bits = change(jax.lax.bitcast_convert_type(value, jnp.int32))
        return jax.lax.bitcast_convert_type(bits, jnp.float32)

    forward, both_ways = jax.custom_jvp(changed), jax.custom_vjp(changed)
    forward.defjvp(lambda primals, tangents: (changed(*primals), *tangents))
    both_ways.defvjp(lambda value: (changed(value), None), lambda _, x: (changed(x),))
    return forward, both_ways


def _filled(tensor: Any, values: Array, where: Array | None) -> Any:
    """Under vmap a tensor is one example, while the values are the whole batch."""

    def fill(own: Any) -> Any:
        if own.shape != values.shape:
            return own
        given = jnp.asarray(values).astype(own.dtype)
        return given if where is None else jnp.where(where, given, own)

    if tensor.shape == values.shape:
        return fill(tensor)
    batched = jax.custom_batching.custom_vmap(fill)
    batched.def_vmap(lambda _size, _is_batched, batch: (batched(batch), True))
    return batched(tensor)

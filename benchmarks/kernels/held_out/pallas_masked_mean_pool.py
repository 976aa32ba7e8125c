"""Mean over the valid prefix of padded bfloat16 sequences in JAX Pallas, with a custom VJP."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from benchmarks.kernels.drawing import floats, normal, size

GRADIENTS = ("x",)
STEPS = 64


def reference(x: Any, lengths: Any) -> Any:
    valid = jnp.arange(x.shape[1])[None, :, None] < lengths[:, None, None]
    total = jnp.where(valid, x.astype(jnp.float32), 0).sum(axis=1)
    return (total / jnp.maximum(lengths, 1)[:, None]).astype(x.dtype)


def valid_steps(length: Any) -> Any:
    steps = pl.program_id(1) * STEPS + jax.lax.broadcasted_iota(jnp.int32, (STEPS, 1), 0)
    return steps < length


def forward_kernel(length_ref: Any, x_ref: Any, out_ref: Any) -> None:
    length = length_ref[0]

    @pl.when(pl.program_id(1) == 0)
    def start() -> None:
        out_ref[...] = jnp.zeros(out_ref.shape, jnp.float32)

    tile = jnp.where(valid_steps(length), x_ref[0].astype(jnp.float32), 0.0)
    out_ref[...] += jnp.sum(tile, axis=0, keepdims=True)

    @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
    def finish() -> None:
        out_ref[...] = out_ref[...] / jnp.maximum(length, 1)


def backward_kernel(length_ref: Any, grad_ref: Any, dx_ref: Any) -> None:
    length = length_ref[0]
    share = grad_ref[...].astype(jnp.float32) / jnp.maximum(length, 1)
    dx_ref[0] = jnp.where(valid_steps(length), share, 0.0).astype(dx_ref.dtype)


def layout(batch: int, steps: int, dim: int) -> Any:
    length = pl.BlockSpec((1,), lambda b, t: (b,))
    tile = pl.BlockSpec((1, STEPS, dim), lambda b, t: (b, t, 0))
    row = pl.BlockSpec((1, dim), lambda b, t: (b, 0))
    return (batch, (steps + STEPS - 1) // STEPS), length, tile, row


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def pool(shape: Any, x: Any, lengths: Any) -> Any:
    grid, length, tile, row = layout(*shape)
    out = jax.ShapeDtypeStruct((shape[0], shape[2]), jnp.float32)
    return pl.pallas_call(
        forward_kernel, out, grid=grid, in_specs=[length, tile], out_specs=row, interpret=True
    )(lengths, x).astype(x.dtype)


def pool_forward(shape: Any, x: Any, lengths: Any) -> Any:
    return pool(shape, x, lengths), lengths


def pool_backward(shape: Any, lengths: Any, grad: Any) -> Any:
    grid, length, tile, row = layout(*shape)
    out = jax.ShapeDtypeStruct(shape, grad.dtype)
    dx = pl.pallas_call(
        backward_kernel, out, grid=grid, in_specs=[length, row], out_specs=tile, interpret=True
    )(lengths, grad)
    return dx, None


pool.defvjp(pool_forward, pool_backward)
compiled_pool = jax.jit(pool, static_argnums=0)


def candidate(x: Any, lengths: Any) -> Any:
    assert x.ndim == 3 and x.size > 0 and x.dtype in (jnp.bfloat16, jnp.float16, jnp.float32)
    assert lengths.shape == x.shape[:1] and lengths.dtype == jnp.int32
    assert np.asarray(lengths).max() <= x.shape[1]
    return compiled_pool(x.shape, x, lengths)


def example() -> tuple[Any, ...]:
    return jnp.asarray(normal(4, 128, 64), jnp.bfloat16), jnp.asarray([128, 96, 50, 16], jnp.int32)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    batch, steps, dim = size(random, 8), size(random), size(random)
    lengths = random.integers(0, steps + 1, batch)
    lengths[random.random(batch) < 0.25] = steps
    x = jnp.asarray(floats(random, batch, steps, dim), jnp.bfloat16)
    return x, jnp.asarray(lengths, jnp.int32)

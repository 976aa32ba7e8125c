"""SwiGLU in Pallas, on padded tiles."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas

from benchmarks.kernels.drawing import floats, normal, size


def tile(gate: Any, up: Any, out: Any) -> None:
    out[...] = gate[...] / (1.0 + jnp.exp(-gate[...])) * up[...]


@jax.jit
def candidate(gate: Any, up: Any) -> Any:
    height, width = gate.shape
    padding = ((0, -height % 32), (0, -width % 128))
    gate, up = jnp.pad(gate, padding), jnp.pad(up, padding)
    block = pallas.BlockSpec((32, 128), lambda row, column: (row, column))
    grid = (gate.shape[0] // 32, gate.shape[1] // 128)
    like = jax.ShapeDtypeStruct(gate.shape, gate.dtype)
    call = pallas.pallas_call(
        tile, like, grid=grid, in_specs=[block, block], out_specs=block, interpret=True
    )
    return call(gate, up)[:height, :width]


@jax.jit
def reference(gate: Any, up: Any) -> Any:
    return jax.nn.silu(gate) * up


def example() -> tuple[Any, ...]:
    return jnp.array(normal(32, 128)), jnp.array(normal(32, 128, seed=1))


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    shape = size(random), size(random)
    return jnp.array(floats(random, *shape)), jnp.array(floats(random, *shape))

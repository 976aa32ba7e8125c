"""One fused AdamW step (parameters and both moments) over flat blocks, in JAX Pallas."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from benchmarks.kernels.drawing import floats, normal, size

BLOCK = 4096
BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-8


def reference(param: Any, grad: Any, m: Any, v: Any, step: int, lr: float, decay: float) -> Any:
    m = BETA1 * m + (1 - BETA1) * grad
    v = BETA2 * v + (1 - BETA2) * grad * grad
    m_hat = m / (1 - BETA1**step)
    root = jnp.sqrt(v) / (1 - BETA2**step) ** 0.5
    return param * (1 - lr * decay) - lr * m_hat / (root + EPS), m, v


def adamw_kernel(
    scalars: Any, p_ref: Any, g_ref: Any, m_ref: Any, v_ref: Any, p_out: Any, m_out: Any, v_out: Any
) -> None:
    shrink, step_size, correction = scalars[0], scalars[1], scalars[2]
    g = g_ref[...]
    m = BETA1 * m_ref[...] + (1 - BETA1) * g
    v = BETA2 * v_ref[...] + ((1 - BETA2) * g) * g
    denominator = jnp.sqrt(v) / correction + EPS
    p_out[...] = p_ref[...] * shrink - step_size * m / denominator
    m_out[...] = m
    v_out[...] = v


@partial(jax.jit, static_argnames="block")
def launch(scalars: Any, arrays: Any, block: int) -> Any:
    count, shape = arrays[0].size, arrays[0].shape
    blocks = (count + block - 1) // block
    flat = [jnp.pad(a.reshape(-1), (0, blocks * block - count)) for a in arrays]
    spec = pl.BlockSpec((block,), lambda i: (i,))
    outputs = pl.pallas_call(
        adamw_kernel,
        out_shape=[jax.ShapeDtypeStruct((blocks * block,), jnp.float32)] * 3,
        grid=(blocks,),
        in_specs=[pl.BlockSpec((3,), lambda i: (0,)), spec, spec, spec, spec],
        out_specs=[spec, spec, spec],
        interpret=True,
    )(scalars, *flat)
    return tuple(out[:count].reshape(shape) for out in outputs)


def candidate(param: Any, grad: Any, m: Any, v: Any, step: int, lr: float, decay: float) -> Any:
    arrays = (param, grad, m, v)
    assert all(a.shape == param.shape and a.dtype == jnp.float32 for a in arrays)
    assert param.size > 0 and step >= 1
    step_size = lr / (1 - BETA1**step)
    correction = (1 - BETA2**step) ** 0.5
    scalars = jnp.asarray([1 - lr * decay, step_size, correction], jnp.float32)
    return launch(scalars, arrays, BLOCK)


def example() -> tuple[Any, ...]:
    param, grad, m, v = (normal(128, 64, seed=seed) for seed in range(4))
    return (*map(jnp.asarray, (param, grad, 0.1 * m, 0.01 * v * v)), 10, 1e-3, 0.01)


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    shape = size(random), size(random)
    param, grad, m, v = (floats(random, *shape) for _ in range(4))
    if random.random() < 0.2:
        m, v = np.zeros_like(m), np.zeros_like(v)
    if random.random() < 0.2:
        grad = grad * (random.random(shape) < 0.5)
    lr, decay = float(10 ** random.uniform(-4, 0)), float(random.choice([0.0, 0.01, 0.1, 0.5]))
    return (*map(jnp.asarray, (param, grad, m, v * v)), size(random, 5000), lr, decay)

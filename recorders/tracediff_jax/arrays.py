"""Makes JAX's arrays for a kernel's cases."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import jax
import numpy as np

from tracediff.recorder import Array, Arrays, HostTensor, Weighted


class JaxArrays(Arrays):
    name = "JAX"
    has_strides = False

    def __init__(self) -> None:
        self.has_float64 = bool(jax.config.jax_enable_x64)

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def to_host(self, tensor: Any) -> HostTensor:
        # Under `differentiate` it is a tracer, whose values show once its tangent is dropped.
        is_traced = isinstance(tensor, jax.core.Tracer)
        return HostTensor.of(np.asarray(jax.lax.stop_gradient(tensor) if is_traced else tensor))

    def made(self, values: Array, like: Any) -> Any:
        is_narrow = values.dtype.kind in "iu" and values.itemsize == 8 and not self.has_float64
        return jax.device_put(
            values.astype(f"{values.dtype.kind}4") if is_narrow else values.copy()
        )

    def differentiate(
        self, function: Callable[[Sequence[Any]], Weighted], primals: Sequence[Any]
    ) -> Sequence[Any]:
        weights: list[Any] = []

        def results(*given: Any) -> list[Any]:
            weighted = function(given)
            weights.extend(weight for _, weight in weighted)
            return [result for result, _ in weighted]

        _, pull_back = jax.vjp(results, *primals)
        return list(pull_back(weights))

    def wide(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], jax.enable_x64())

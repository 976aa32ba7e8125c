"""Makes MLX's arrays for a kernel's cases."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import mlx.core as mx

from tracediff.recorder import Array, Arrays, HostTensor, Weighted
from tracediff_mlx.tensors import host_tensor, is_array


class MlxArrays(Arrays):
    name = "MLX"
    has_float64 = False

    def owns(self, value: object) -> bool:
        return is_array(value)

    def to_host(self, tensor: Any) -> HostTensor:
        return host_tensor(tensor)

    def made(self, values: Array, like: Any) -> Any:
        host = HostTensor.of(values)
        stored = getattr(mx, host.bits.dtype.name.replace("bool", "bool_"))
        array = mx.array(host.bits, stored)
        return array.view(mx.bfloat16) if host.dtype == "bfloat16" else array

    def strided(self, flat: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return mx.as_strided(flat, shape, strides, offset)

    def differentiate(
        self, function: Callable[[Sequence[Any]], Weighted], primals: Sequence[Any]
    ) -> Sequence[Any]:
        def total(given: Sequence[Any]) -> Any:
            return sum(((y * weight).sum() for y, weight in function(given)), mx.array(0.0))

        return list(mx.grad(total)(list(primals)))

    def wide(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], mx.stream(mx.cpu))

    def write_into(self, tensor: Any, values: Any) -> Any:
        tensor[...] = values
        return tensor

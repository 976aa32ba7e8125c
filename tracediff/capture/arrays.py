"""How to make a framework's tensors and differentiate a function of them, with no recording on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tracediff.capture.tensors.quantized import Quantized
from tracediff.trace.dtypes import Array, HostTensor

Weighted = Sequence[tuple[Any, Any]]
"""Each result that has a gradient, with the gradient that enters it."""


class Arrays(ABC):
    """What `check_kernel` and `sweep` need of a framework."""

    name: str
    has_strides = True
    has_float64 = True
    """Whether float64 stays float64 outside `wide`."""
    differentiates = True

    @abstractmethod
    def owns(self, value: object) -> bool: ...

    @abstractmethod
    def to_host(self, tensor: Any) -> HostTensor: ...

    @abstractmethod
    def made(self, values: Array, like: Any) -> Any:
        """A new tensor, on the device of `like` if that is of this framework."""

    def strided(self, flat: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        """A view of a flat tensor. The strides and the offset count elements."""
        raise NotImplementedError

    def differentiate(
        self, function: Callable[[Sequence[Any]], Weighted], primals: Sequence[Any]
    ) -> Sequence[Any]:
        """The gradient of each primal, or None. `function` is called once, with their stand-ins."""
        raise NotImplementedError

    def asks_for_gradient(self, tensor: Any) -> bool:
        return False

    def as_quantized(self, tensor: Any) -> Quantized | None:
        return None

    def wide(self) -> AbstractContextManager[object]:
        """Within it, tensors can be float64."""
        return nullcontext()

    def write_into(self, tensor: Any, values: Any) -> Any:
        """The tensor with those values, in the same memory if the framework allows that."""
        return values


class NumpyArrays(Arrays):
    name = "NumPy"
    differentiates = False

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def to_host(self, tensor: Any) -> HostTensor:
        return HostTensor.of(np.asarray(tensor))

    def made(self, values: Array, like: Any) -> Any:
        return values[()] if isinstance(like, np.generic) else values.copy()

    def strided(self, flat: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        in_bytes = [stride * flat.itemsize for stride in strides]
        return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, in_bytes)

    def write_into(self, tensor: Any, values: Any) -> Any:
        if isinstance(tensor, np.generic):
            return values
        tensor[...] = values
        return tensor

"""Where a device rounds the operands of float32 products."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

from tracediff.recorder import Array, measured_products, rounding_note
from tracediff_jax.callbacks import is_traced

_SWITCH = "set JAX_DEFAULT_MATMUL_PRECISION=highest"


class Products:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._measured: dict[Hashable, str] = {}

    def of(self, operands: Sequence[Any]) -> str:
        device, setting = _device_of(operands), jax.config.jax_default_matmul_precision
        if device.platform == "cpu" and setting is None:
            return ""
        if (device, setting) not in self._measured:
            found = self._measured[device, setting] = _measure(device, setting)
            if found:
                self._note(rounding_note(device.device_kind, found, _SWITCH))
        return self._measured[device, setting]


def _device_of(operands: Sequence[Any]) -> Any:
    """A tracer is on no device yet, and will most likely run on the default one."""
    placed = (x.sharding.addressable_devices for x in operands if not is_traced(x))
    if devices := next(filter(None, placed), None):
        return next(iter(devices))
    default = jax.config.jax_default_device
    is_device = default is not None and not isinstance(default, str)
    return default if is_device else jax.local_devices(backend=default)[0]


def _measure(device: Any, setting: Any) -> str:
    """In a new thread, which has none of the program's transformations, axes and meshes."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(measured_products, partial(_multiply, device, setting)).result()


def _multiply(device: Any, setting: Any, a: Array, b: Array) -> Array:
    with jax.default_matmul_precision(setting):
        return np.asarray(jax.lax.dot(jax.device_put(a, device), jax.device_put(b, device)))

"""Reports each function of jax.numpy and jax.nn that the program calls, traced or not.

JAX's own primitives would not do: outside jit most calls go straight to compiled code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.array import ArrayImpl

from tracediff.recorder import Session, Tensors

_FUNCTIONS = ("function", "PjitFunction", "ufunc", "custom_jvp")
_RUN_THE_PROGRAM = {"apply_along_axis", "apply_over_axes", "fromfunction", "piecewise"}
_ABOUT_BYTES = {"frombuffer", "fromfile", "issubdtype", "isdtype"}
# Not all of lax, since JAX knows some of its functions by identity, as `max` in a pooling.
_OF_LAX = (
    *("dot_general", "conv_general_dilated", "conv_transpose", "reduce_window", "select", "top_k"),
    *("rsqrt", "square", "erf", "logistic", "stop_gradient", "convert_element_type"),
    *("dynamic_slice", "dynamic_update_slice"),
)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor"
_METHODS = (
    *(f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r")),
    *("__neg__", "__abs__", "__invert__", "__getitem__"),
    *("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"),
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "cumprod", "cumsum", "dot"),
    *("flatten", "max", "mean", "min", "prod", "ravel", "repeat", "reshape", "round", "sort"),
    *("squeeze", "std", "sum", "swapaxes", "take", "transpose", "var"),
)


class _Function:
    """A watched function that keeps its attributes, as `jnp.add` has `reduce`."""

    def __init__(self, call: Callable[..., Any], original: Any) -> None:
        vars(self).update(vars(call), __name__=call.__name__, __doc__=call.__doc__)
        self._call, self.__wrapped__ = call, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


def hook_operations(session: Session, tensors: Tensors) -> None:
    patches = session.patches

    def run(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def whole(*args: Any, **kwargs: Any) -> Any:
            with session.unobserved:  # These functions are made of each other.
                return original(*args, **kwargs)

        is_about_bytes = name in _ABOUT_BYTES
        result = session.arithmetic.run(tensors, whole, args, kwargs, keeps_type=is_about_bytes)
        session.operations.add(tensors, name, args, kwargs, result)
        return result

    def watch(owner: Any, name: str) -> None:
        original = getattr(owner, name)
        call = patches.wrapper(original, partial(run, name))
        is_ufunc = isinstance(original, jnp.ufunc)
        patches.set(owner, name, _Function(call, original) if is_ufunc else call)

    for module in (jnp, jnp.linalg, jax.nn):
        for name, member in list(vars(module).items()):
            is_public = not (name.startswith("_") or name in _RUN_THE_PROGRAM)
            if is_public and type(member).__name__ in _FUNCTIONS:
                watch(module, name)
    for name in _OF_LAX:
        watch(jax.lax, name)
    watch(jax.image, "resize")
    for cls in (ArrayImpl, jax.core.Tracer):
        for name in filter(vars(cls).__contains__, _METHODS):
            watch(cls, name)
        for name in {"T", "mT"} & vars(cls).keys():
            getter = patches.wrapper(vars(cls)[name].fget, partial(run, name))
            patches.set(cls, name, property(getter))

"""Reports each function of MLX that the program calls, and each operator of its arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from tracediff.recorder import Session, Tensors

_NO_OPERATIONS = {
    *("eval", "async_eval", "depends", "synchronize", "jvp", "vjp", "load", "key", "seed"),
    *("__init__", "__iter__", "__len__", "__bool__", "__hash__", "__repr__", "__str__"),
    *("__getstate__", "__setstate__", "__copy__", "__deepcopy__", "__dlpack__", "item", "tolist"),
}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


def hook_operations(session: Session, tensors: Tensors) -> None:
    def run(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        written = args[:1] if name in _IN_PLACE else ()
        result = session.arithmetic.run(
            tensors, original, args, kwargs, written=written, keeps_type=name == "view"
        )
        made = args[0] if name == "__setitem__" else result
        session.operations.add(tensors, name, args, kwargs, made)
        return result

    def draw(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        session.operations.add(tensors, name, args, kwargs, result, draw="")
        return result

    def build(original: Callable[..., Any], fun: Any, *args: Any, **kwargs: Any) -> Any:
        """A compiled function is one operation."""
        compiled, name = original(fun, *args, **kwargs), getattr(fun, "__name__", "compiled")
        return session.patches.wrapper(compiled, partial(run, name))

    for owner in (mx, mx.fast, mx.linalg, mx.fft, mx.array, mx.random):
        for name, member in list(vars(owner).items()):
            if type(member).__name__ in ("nb_func", "nb_method") and name not in _NO_OPERATIONS:
                hook = partial(draw if owner is mx.random else run, name)
                session.patches.wrap(owner, name, hook)
    for name in {"T", "mT"} & vars(mx.array).keys():
        getter = session.patches.wrapper(vars(mx.array)[name].fget, partial(run, name))
        session.patches.set(mx.array, name, property(getter))
    session.patches.wrap(mx, "compile", build)

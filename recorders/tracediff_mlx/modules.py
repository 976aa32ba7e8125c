"""Records every call of an mlx.nn.Module."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import mlx.core as mx
from mlx import nn

from tracediff.recorder import (
    FORMATS,
    Modules,
    Quantized,
    Role,
    Session,
    find_leaves,
    frames,
    hook_subclasses,
    is_a,
)
from tracediff_mlx.compiled import compiling_inside_model
from tracediff_mlx.tensors import is_array

_QUANTIZED_PARTS = ("weight", "scales", "biases")


class MlxModules(Modules):
    is_eager = True

    def is_module(self, value: object) -> bool:
        return is_a(value, nn.Module)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return ((leaf.slot, leaf.value) for leaf in find_leaves(dict(module), self.is_module))

    def weights(self, module: Any) -> Iterable[tuple[str, Any, Role]]:
        members = dict(module)
        if quantized := _quantized_weight(module):
            members = {name: x for name, x in members.items() if name not in _QUANTIZED_PARTS}
            yield "weight", quantized, Role.PARAMETER
        for leaf in find_leaves(members, is_array, is_module=self.is_module):
            # MLX has no buffers: it hides such arrays, or freezes them as BatchNorm does.
            is_buffer = leaf.slot.startswith(("_", "running_"))
            yield leaf.slot, leaf.value, Role.BUFFER if is_buffer else Role.PARAMETER

    def attributes(self, module: Any) -> Mapping[str, Any]:
        # A module keeps tuples, such as a stride, among its items.
        own = vars(module)
        rate = {"p": 1 - own["_p_1"]} if "_p_1" in own else {}  # A dropout's.
        return {**own, **module, **rate, "training": own.get("_training")}

    def assign(self, module: Any, replacements: Mapping[int, Any]) -> Callable[[], object]:
        def everything(_module: Any, _key: str, value: Any) -> bool:
            return isinstance(value, dict | list) or is_array(value)

        module.apply(lambda array: replacements.get(id(array), array), everything)
        return lambda: None

    def contents(self, value: object) -> Mapping[str, Any]:
        held = dict(super().contents(value))
        # mlx-lm's caches grow in blocks, and only what lies before the offset has been written.
        if isinstance(offset := held.get("offset"), int):
            for name in ("keys", "values"):
                if is_array(held.get(name)) and held[name].ndim == 4:
                    held[name] = held[name][:, :, :offset]
        return held


def install(session: Session) -> None:
    def around(record: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if session.calls.innermost is not None:
            return record(module, *args, **kwargs)
        if not session.functional.depth and _is_being_differentiated():
            session.training.unseen_gradient_function()
        with compiling_inside_model(session):
            return record(module, *args, **kwargs)

    if session.options.no_dropout:
        for dropout in (nn.Dropout, nn.Dropout2d, nn.Dropout3d):
            session.patches.wrap(dropout, "__call__", lambda _, module, x: x)
    hook_subclasses(session, MlxModules(), nn.Module, around)


def _quantized_weight(module: Any) -> Quantized | None:
    """The quantised layers of MLX and of mlx-lm share these attributes, and no base class."""
    codes, scales, biases = map(module.get, _QUANTIZED_PARTS)
    bits, mode = vars(module).get("bits"), vars(module).get("mode", "affine")
    name = f"affine{bits}" if mode == "affine" else mode
    if not (is_array(codes) and is_array(scales) and codes.dtype == mx.uint32 and name in FORMATS):
        return None
    shape = (*codes.shape[:-1], codes.shape[-1] * 32 // FORMATS[name].bits)
    return Quantized(name, codes, scales, biases=biases, shape=shape)


def _is_being_differentiated() -> bool:
    """Whether a function made by nn.value_and_grad is running."""
    running = ((frame.f_globals.get("__name__"), frame.f_code.co_qualname) for frame in frames())
    return any(
        home == "mlx.nn.utils" and name.startswith("value_and_grad") for home, name in running
    )

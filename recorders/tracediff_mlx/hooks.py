"""Everything that is hooked once mlx.core is imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from tracediff.recorder import FORMATS, Session, dtype_named, hook_saver
from tracediff_mlx.compiled import hook_compile
from tracediff_mlx.gradients import hook_gradients
from tracediff_mlx.operations import hook_operations
from tracediff_mlx.tensors import MlxTensors, is_on_gpu

_SAVERS = {"save": ["arr"], "save_safetensors": ["arrays"], "savez": [], "savez_compressed": []}


def install(session: Session) -> None:
    tensors = MlxTensors(session)
    session.add_framework(tensors)
    hook_compile(session)
    hook_gradients(session)
    if session.operations.are_recorded or session.arithmetic.is_changed:
        hook_operations(session, tensors)
    for name, saved in _SAVERS.items():
        hook_saver(session.patches, session.results, mx, name, "file", *saved)
    session.patches.wrap(mx, "quantize", partial(_quantize, session))
    session.patches.wrap(mx.fast, "rope", partial(_rope, session))


def _rope(session: Session, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Metal's kernel takes its fast sine and cosine, which are good to about 13 bits."""
    if is_on_gpu() and mx.metal.is_available():
        session.calls.rounds("tfloat32")
    return original(*args, **kwargs)


def _quantize(session: Session, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Inside a module, what is quantised is an activation, as for a quantised cache."""
    given = dict(zip(("w", "group_size", "bits", "mode"), args, strict=False)) | kwargs
    if form := FORMATS.get(given.get("mode", "affine")):
        session.calls.quantizes(form.bits, form.block or 0, dtype_named(form.element).eps)
    else:
        session.calls.quantizes(given.get("bits") or 4, given.get("group_size") or 64)
    return original(*args, **kwargs)

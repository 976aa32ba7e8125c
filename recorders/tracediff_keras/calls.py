"""Records every call of a keras.Layer.

The hook is on `_dispatch_call`, which `stateless_call` reaches too. By then the layer is built, and
its arguments are tensors, with the mask and the mode among them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.ops.operation import Operation

from tracediff.recorder import Role, Session, TracediffError, called_from, find_leaves, weights_in
from tracediff_keras.building import Building
from tracediff_keras.first_calls import FirstCalls
from tracediff_keras.graphs import GraphLines
from tracediff_keras.layers import KerasLayers


def hook_layers(session: Session, kind: KerasLayers, building: Building) -> None:
    calls, lines = session.calls, GraphLines(session)
    first_calls = FirstCalls(session)

    def dispatch(original: Callable[..., Any], operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(original, operation)
        if building.is_running or not session.is_open:
            return run(*args, **kwargs)
        # Some back ends fuse a recurrence and others step through it, so it counts as one call.
        if kind.is_module(operation) and not isinstance(calls.innermost, keras.layers.RNN):
            run = partial(outermost if calls.innermost is None else record, operation, run)
        if line := lines.line_of(operation):
            return called_from(line, run, *args, **kwargs)
        return run(*args, **kwargs)

    def record(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        own: list[Any] = []

        def forward(*args: Any, **kwargs: Any) -> Any:
            own.append(call(*args, **kwargs))
            return own[-1]

        try:
            result = calls.run(kind, layer, forward, args, kwargs)
        except TracediffError as refusal:
            # Or else Keras buries the message in a description of the call.
            vars(refusal)["_keras_call_info_injected"] = True
            raise
        if result is not own[-1]:
            _hand_on_masks(session, own[-1], result)
        return result

    def outermost(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if building.is_dry_run(layer):
            with building.unrecorded():
                return call(*args, **kwargs)
        with first_calls.around(layer):
            result = record(layer, call, *args, **kwargs)
        # On JAX the optimizer never sees these, and the model lacks them for as long as it trains.
        place = calls.last_root
        weights = weights_in(kind, layer, place.root, place.path)
        if buffers := [weight for weight in weights if weight.role is Role.BUFFER]:
            session.training.buffers(buffers)
        return result

    session.patches.wrap(Operation, "_dispatch_call", dispatch)


def _hand_on_masks(session: Session, own: Any, given: Any) -> None:
    """A mask is an attribute of a tensor, which one that stands in for it must have too."""
    pairs = zip(*(find_leaves(x, session.is_tensor) for x in (own, given)), strict=True)
    for old, new in pairs:
        if (mask := get_keras_mask(old.value)) is not None:
            set_keras_mask(new.value, mask)

"""How to look inside a keras.Layer."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras.src.backend.common import global_state

from tracediff.recorder import Modules, Role, TracediffError, is_a
from tracediff_keras.variables import by_name, feed, own_variables, tensor_of

_NOT_SETTINGS = {
    *("name", "built", "autocast", "supports_jit", "call_signature_parameters"),
    *("compiled", "jit_compile", "steps_per_execution", "output_names", "training"),
    *("stop_training", "stop_evaluating", "stop_predicting"),
}
_ACTIVATIONS = ("activation", "recurrent_activation")


class KerasLayers(Modules):
    is_built_on_others = True

    def is_module(self, value: object) -> bool:
        return is_a(value, keras.Layer)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(module, keras.layers.TorchModuleWrapper):
            return [("module", module.module)]
        # A Sequential also holds a functional model, of the same layers.
        graph = module._functional if isinstance(module, keras.Sequential) else None
        inside = (layer for layer in module._layers if layer is not graph)
        return by_name(x for x in inside if not isinstance(x, keras.layers.InputLayer))

    def weights(self, module: Any) -> Iterable[tuple[str, Any, Role]]:
        for name, variable, role in own_variables(module):
            if (tensor := tensor_of(variable)) is not None:
                yield name, tensor, role

    def attributes(self, module: Any) -> Mapping[str, Any]:
        settings = {key: item for key, item in vars(module).items() if key not in _NOT_SETTINGS}
        for key in settings.keys() & _ACTIVATIONS:
            settings[key] = getattr(settings[key], "__name__", settings[key])
        # The mode belongs to the call, and is handed down from the outermost.
        context = global_state.get_global_attribute("current_call_ctx")
        return settings | {"training": bool(context and context.get_value("training") is True)}

    def assign(self, module: Any, replacements: Mapping[int, Any]) -> Callable[[], object]:
        feed(module.weights, replacements)
        return lambda: None

    def replica(self, module: Any) -> Callable[..., Any]:
        raise TracediffError("a Keras layer cannot be stressed. Replay without --stress.")

    def full_precision(self) -> AbstractContextManager[object]:
        raise TracediffError(
            "Keras casts by its dtype policy. Set that to float32, and replay without --upcast."
        )

    def forward(self, module: Any) -> Callable[..., Any]:
        call: Callable[..., Any] = type(module).call
        return call

    def precision_of(self, module: Any) -> str:
        return "" if module.compute_dtype == module.variable_dtype else str(module.compute_dtype)

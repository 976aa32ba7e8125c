"""Records each call of a keras.Loss as that of a loss module, with its labels and weights."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import keras

from tracediff.recorder import Modules, Role, Session, is_a
from tracediff_keras.building import Building


class KerasLosses(Modules):
    def is_module(self, value: object) -> bool:
        return is_a(value, keras.Loss)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return ()

    def weights(self, module: Any) -> Iterable[tuple[str, Any, Role]]:
        return ()

    def attributes(self, module: Any) -> Mapping[str, Any]:
        return {"reduction": module.reduction, **getattr(module, "_fn_kwargs", {})}

    def is_loss(self, module: Any) -> bool:
        return True


def hook_losses(session: Session, building: Building) -> None:
    kind = KerasLosses()

    def call(original: Callable[..., Any], loss: Any, /, *args: Any, **kwargs: Any) -> Any:
        if building.is_running:
            return original(loss, *args, **kwargs)
        return session.calls.run(kind, loss, partial(original, loss), args, kwargs)

    session.patches.wrap(keras.Loss, "__call__", call)

"""Drops a call that only built a model, which shows when all its weights are then set.

A subclassed model has no weights to load until it has run, so scripts call it on dummy data first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.variables import Variable

from tracediff.recorder import DryRun, Session

_NOTE = "the call that built a Keras model was left out, since all its weights were then replaced"


@dataclass
class _FirstCall:
    run: DryRun
    unset: set[int]
    """The ids of the parameters that still have their initial values."""


class FirstCalls:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._just_built: WeakSet[Any] = WeakSet()
        self._pending: WeakKeyDictionary[Any, _FirstCall] = WeakKeyDictionary()
        session.patches.wrap(keras.Layer, "_maybe_build", self._build)
        session.patches.wrap(Variable, "assign", self._assign)

    @contextmanager
    def around(self, model: Any) -> Iterator[None]:
        """For each outermost call."""
        if (first := self._pending.pop(model, None)) and not first.unset:
            first.run.retract(_NOTE)
        if model not in self._just_built:
            yield
            return
        self._just_built.clear()
        run = DryRun(self._session)
        with run.running():
            yield
        if unset := {id(variable) for variable in model.trainable_weights}:
            self._pending[model] = _FirstCall(run, unset)

    def _build(self, original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_outermost = self._session.calls.innermost is None and not in_stateless_scope()
        if is_outermost and not layer.built and _has_values(*args, **kwargs):
            self._just_built.add(layer)
        return original(layer, *args, **kwargs)

    def _assign(self, original: Callable[..., Any], variable: Any, value: Any) -> Any:
        for first in self._pending.values():
            first.unset.discard(id(variable))
        return original(variable, value)


def _has_values(call_spec: Any) -> bool:
    given = keras.tree.flatten(call_spec.tensor_arguments_dict)
    return not any(map(keras.backend.is_keras_tensor, given))

from functools import partial
from types import FunctionType
from typing import Any

import jax
import numpy as np
import optax
from flax import linen

from tests.recorders.libraries.for_jax import JaxLibrary, by_name, summed, transformation


class Linen(JaxLibrary):
    def module(self, forward, **members):
        arrays = {k: v for k, v in members.items() if isinstance(v, np.ndarray)}
        fields = {k: v for k, v in members.items() if k not in arrays}

        def setup(self):
            for name, array in arrays.items():
                setattr(self, name, self.param(name, linen.initializers.normal(), array.shape))

        forward = _named_call(forward)
        namespace = {"__call__": forward, "setup": setup, "arrays": arrays}
        annotations = {"__annotations__": dict.fromkeys(fields, Any)}
        return type("Model", (linen.Module,), namespace | annotations)(**fields)

    def call(self, model, *args, **kwargs):
        return _apply(model, _parameters(model), *args, **kwargs)

    def dropout(self):
        return linen.Dropout(0.5, deterministic=False)

    def checkpointed(self, forward):
        return linen.remat(_named_call(forward))

    def train(self, model, loss, steps, optimizer="SGD", clip=None, frozen=()):
        parameters = _parameters(model)
        fixed = {name: parameters.pop(name) for name in frozen}
        optimizer = transformation(optimizer, clip)
        gradient = jax.grad(lambda free, x: loss(partial(_apply, model, free | fixed), x))

        @jax.jit
        def step(parameters, state, batches):
            gradients = summed([gradient(parameters, batch) for batch in batches])
            updates, state = optimizer.update(gradients, state, parameters)
            return optax.apply_updates(parameters, updates), state

        state = jax.jit(optimizer.init)(parameters)
        for batches in steps:
            parameters, state = step(parameters, state, batches)
        return by_name(parameters)


def _apply(model, parameters, /, *args, **kwargs):
    rngs = {"dropout": jax.device_put(np.zeros(2, np.uint32))}
    return model.apply({"params": parameters}, *args, rngs=rngs, **kwargs)


def _parameters(module):
    inner = {name: _parameters(m) for name, m in vars(module).items() if hasattr(m, "arrays")}
    return jax.device_put(module.arrays) | {name: tree for name, tree in inner.items() if tree}


def _named_call(forward):
    """linen knows a method by the name of its function."""
    named = FunctionType(
        forward.__code__, forward.__globals__, "__call__", closure=forward.__closure__
    )
    named.__defaults__, named.__kwdefaults__ = forward.__defaults__, forward.__kwdefaults__
    return named

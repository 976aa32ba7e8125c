from typing import Any

import equinox
import jax
import numpy as np

from tests.recorders.libraries.for_jax import JaxLibrary, by_name, summed, transformation


class _KeyedDropout(equinox.nn.Dropout):
    def __call__(self, x):
        return super().__call__(x, key=jax.random.key(0))


class Equinox(JaxLibrary):
    def module(self, forward, **members):
        namespace = {"__call__": forward, "__annotations__": dict.fromkeys(members, Any)}
        arrays = {k: self.tensor(v) for k, v in members.items() if isinstance(v, np.ndarray)}
        return type("Model", (equinox.Module,), namespace)(**members | arrays)

    def dropout(self):
        return _KeyedDropout(0.5)

    def checkpointed(self, forward):
        return lambda self, x: equinox.filter_checkpoint(forward)(self, x)

    def train(self, model, loss, steps, optimizer="SGD", clip=None, frozen=()):
        trained = jax.tree.map_with_path(
            lambda keys, leaf: equinox.is_array(leaf) and keys[0].name not in frozen, model
        )
        free, fixed = equinox.partition(model, trained)
        optimizer = transformation(optimizer, clip)
        gradient = equinox.filter_grad(lambda free, x: loss(equinox.combine(free, fixed), x))

        @equinox.filter_jit
        def step(free, state, batches):
            gradients = summed([gradient(free, batch) for batch in batches])
            updates, state = optimizer.update(gradients, state, free)
            return equinox.apply_updates(free, updates), state

        state = jax.jit(optimizer.init)(free)
        for batches in steps:
            free, state = step(free, state, batches)
        return by_name(free)

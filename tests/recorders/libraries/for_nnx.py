import numpy as np
from flax import nnx

from tests.recorders.libraries.for_jax import JaxLibrary, by_name, summed, transformation


class Nnx(JaxLibrary):
    def module(self, forward, **members):
        module = type("Model", (nnx.Module,), {"__call__": forward})()
        for name, member in members.items():
            is_array = isinstance(member, np.ndarray)
            setattr(module, name, nnx.Param(self.tensor(member)) if is_array else member)
        return module

    def dropout(self):
        return nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def checkpointed(self, forward):
        return nnx.remat(forward)

    def train(self, model, loss, steps, optimizer="SGD", clip=None, frozen=()):
        trained = nnx.All(nnx.Param, *(nnx.Not(nnx.PathContains(name)) for name in frozen))
        optimizer = nnx.Optimizer(model, transformation(optimizer, clip), wrt=trained)
        gradient = nnx.grad(loss, argnums=nnx.DiffState(0, trained))

        @nnx.jit
        def step(model, optimizer, batches):
            optimizer.update(model, summed([gradient(model, batch) for batch in batches]))

        for batches in steps:
            step(model, optimizer, batches)
        return by_name(nnx.to_pure_dict(nnx.state(model, nnx.Param)))

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_map

from tests.recorders.conformance.library import TrainingLibrary

_SETTINGS = {"SGD": {"momentum": 0.5}, "Adafactor": {"relative_step": False}}


class Mlx(TrainingLibrary):
    packages = ("mlx",)
    dtypes = (
        *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
        *("float16", "bfloat16", "float32", "complex64"),
    )

    def tensor(self, array):
        if array.dtype.name == "bfloat16":
            return mx.array(array.view(np.uint16)).view(mx.bfloat16)
        return mx.array(array)

    def module(self, forward, **members):
        module = type("Model", (nn.Module,), {"__call__": forward})()
        for name, member in members.items():
            setattr(module, name, mx.array(member) if isinstance(member, np.ndarray) else member)
        return module

    def dropout(self):
        return nn.Dropout(0.5)

    def checkpointed(self, forward):
        return lambda self, x: nn.utils.checkpoint(self, lambda x: forward(self, x))(x)

    def train(self, model, loss, steps, optimizer="SGD", clip=None, frozen=()):
        for name in frozen:
            model[name].freeze()
        optimizer = getattr(optimizers, optimizer)(0.125, **_SETTINGS.get(optimizer, {}))
        differentiate = nn.value_and_grad(model, loss)
        for batches in steps:
            each = [differentiate(model, batch)[1] for batch in batches]
            gradients = tree_map(lambda *parts: sum(parts), *each)
            if clip:
                gradients, _ = optimizers.clip_grad_norm(gradients, clip)
            optimizer.update(model, gradients)
        return {name: np.array(weight) for name, weight in tree_flatten(model.parameters())}

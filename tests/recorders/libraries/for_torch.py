import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.recorders.conformance.library import TrainingLibrary


class Torch(TrainingLibrary):
    packages = ("torch",)
    dtypes = (
        *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    )
    optimizers = ("SGD", "Adam", "AdamW", "Adafactor", "RMSprop")

    def tensor(self, array):
        if array.dtype.name in ("bfloat16", *self.dtypes[-5:]):
            bits = torch.tensor(array.view(f"u{array.itemsize}"))
            return bits.view(getattr(torch, array.dtype.name))
        return torch.tensor(array)

    def numpy(self, tensor):
        return tensor.detach().numpy().copy()

    def module(self, forward, **members):
        module = type("Model", (nn.Module,), {"forward": forward})()
        for name, member in members.items():
            is_array = isinstance(member, np.ndarray)
            setattr(module, name, nn.Parameter(self.tensor(member)) if is_array else member)
        return module

    def dropout(self):
        return nn.Dropout(0.5)

    def checkpointed(self, forward):
        return lambda self, x: checkpoint(forward, self, x, use_reentrant=False)

    def train(self, model, loss, steps, optimizer="SGD", clip=None, frozen=()):
        for name in frozen:
            getattr(model, name).requires_grad_(False)
        momentum = {"momentum": 0.5} if optimizer == "SGD" else {}
        optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=0.125, **momentum)
        for batches in steps:
            optimizer.zero_grad()
            for batch in batches:
                loss(model, batch).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        return {name: self.numpy(weight) for name, weight in model.named_parameters()}

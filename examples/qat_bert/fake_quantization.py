"""int8 fake quantisation with a straight-through gradient, in both frameworks."""

import mlx.core as mx
import mlx.nn
import torch


def in_torch(x):
    scale = x.detach().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return x + (torch.round(x / scale) * scale - x).detach()


def in_mlx(x):
    scale = mx.maximum(mx.abs(x).max(-1, keepdims=True), 1e-12) / 127
    return x + mx.stop_gradient(mx.round(x / scale) * scale - x)


class TorchLinear(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(in_torch(x), in_torch(self.weight), self.bias)


class MlxLinear(mlx.nn.Linear):
    def __call__(self, x):
        return in_mlx(x) @ in_mlx(self.weight).T + self.bias


def switch_on(torch_model, mlx_model):
    for layer in (*torch_model.modules(), *mlx_model.modules()):
        if isinstance(layer, torch.nn.Linear | mlx.nn.Linear):
            cls = TorchLinear if isinstance(layer, torch.nn.Linear) else MlxLinear
            object.__setattr__(layer, "__class__", cls)

"""The ResNet in Flax linen, with automatic names."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.ports import resnet
from benchmarks.ports.port import Port


def conv_norm(x: Any, channels: int, size: int, stride: int, padding: Any = None) -> Any:
    x = nn.Conv(channels, (size, size), stride, padding or size // 2, use_bias=False)(x)
    return nn.BatchNorm(use_running_average=True)(x)


class Block(nn.Module):
    channels: int
    stride: int

    @nn.compact
    def __call__(self, x: Any) -> Any:
        shortcut = conv_norm(x, self.channels, 1, self.stride) if self.stride > 1 else x
        y = nn.relu(conv_norm(x, self.channels, 3, self.stride))
        return nn.relu(conv_norm(y, self.channels, 3, 1) + shortcut)


class ResNet(nn.Module):
    blocks: Sequence[Any] = (Block,) * len(resnet.BLOCKS)

    @nn.compact
    def __call__(self, x: Any) -> Any:
        x = nn.relu(conv_norm(x, resnet.STEM, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block, (_, channels, stride) in zip(self.blocks, resnet.BLOCKS, strict=True):
            x = block(channels, stride)(x)
        return nn.Dense(resnet.CLASSES)(x.mean(axis=(1, 2)))


def in_linen(pixels: Any, dtype: str = "float32", seed: int = 0, model: Any = None) -> Port:
    """The port's `model` is its variables."""
    source, model = resnet.torch_model(seed), model or ResNet()
    units, head = resnet.units(source), resnet.head(source)
    parameters: dict[str, Any] = {"Dense_0": {"kernel": head["weight"].T, "bias": head["bias"]}}
    statistics: dict[str, Any] = {}

    def load(count: int, parameters: dict[str, Any], statistics: dict[str, Any]) -> None:
        for n, unit in zip(range(count), units, strict=False):
            parameters[f"Conv_{n}"] = {"kernel": unit["kernel"].transpose(2, 3, 1, 0)}
            parameters[f"BatchNorm_{n}"] = {"scale": unit["weight"], "bias": unit["bias"]}
            statistics[f"BatchNorm_{n}"] = {k: unit[f"running_{k}"] for k in ("mean", "var")}

    load(1, parameters, statistics)
    for n, (_, _, stride) in enumerate(resnet.BLOCKS):
        trees = (tree.setdefault(f"Block_{n}", {}) for tree in (parameters, statistics))
        load(3 if stride > 1 else 2, *trees)
    variables = {"params": parameters, "batch_stats": statistics}
    variables = jax.tree.map(lambda w: jnp.asarray(w, dtype), variables)
    given = jnp.asarray(pixels, dtype)
    return Port(variables, lambda: jax.block_until_ready(model.apply(variables, given)))

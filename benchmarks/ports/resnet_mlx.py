"""The ResNet in MLX."""

from typing import Any

import mlx.core as mx
from mlx import nn

from benchmarks.ports import resnet
from benchmarks.ports.port import Port


class Block(nn.Module):
    def __init__(self, given: int, made: int, stride: int) -> None:
        super().__init__()
        if stride > 1:
            self.downsample = nn.Sequential(
                nn.Conv2d(given, made, 1, stride, bias=False), nn.BatchNorm(made)
            )
        self.conv1, self.bn1 = nn.Conv2d(given, made, 3, stride, 1, bias=False), nn.BatchNorm(made)
        self.conv2, self.bn2 = nn.Conv2d(made, made, 3, 1, 1, bias=False), nn.BatchNorm(made)

    def __call__(self, x: Any) -> Any:
        y = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        return nn.relu(y + (self.downsample(x) if "downsample" in self else x))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, resnet.STEM, 7, 2, 3, bias=False)
        self.bn = nn.BatchNorm(resnet.STEM)
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.blocks = [Block(*sizes) for sizes in resnet.BLOCKS]
        self.fc = nn.Linear(resnet.BLOCKS[-1][1], resnet.CLASSES)

    def __call__(self, x: Any) -> Any:
        x = self.pool(nn.relu(self.bn(self.conv(x))))
        for block in self.blocks:
            x = block(x)
        return self.fc(x.mean(axis=(1, 2)))


def in_mlx(pixels: Any, dtype: str = "float32", seed: int = 0) -> Port:
    source, model = resnet.torch_model(seed), ResNet()
    layers = [(model.conv, model.bn)]
    for block in model.blocks:
        layers += [block.downsample.layers] if "downsample" in block else []
        layers += [(block.conv1, block.bn1), (block.conv2, block.bn2)]
    for (conv, norm), unit in zip(layers, resnet.units(source), strict=True):
        conv.weight = mx.array(unit.pop("kernel").transpose(0, 2, 3, 1))
        norm.update({name: mx.array(value) for name, value in unit.items()})
    model.fc.update({name: mx.array(value) for name, value in resnet.head(source).items()})
    model.eval().set_dtype(getattr(mx, dtype))
    return Port(model, lambda: mx.eval(model(mx.array(pixels).astype(getattr(mx, dtype)))))

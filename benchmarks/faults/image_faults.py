"""Faults in the NHWC ports of a convolutional net."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx import nn

from benchmarks.faults.model import Case, Fault, Plant, planted
from benchmarks.faults.plants import around, code, value
from benchmarks.faults.subjects import resnet_in_linen, resnet_in_mlx, resnet_with_average_pool
from benchmarks.ports import resnet_linen
from benchmarks.ports.port import edited

_STAGES = "resnet.encoder.stages"


def cases() -> Iterator[Case]:
    block, strided = f"{_STAGES}.0.layers.1", f"{_STAGES}.1.layers.0"
    conv, norm = f"{block}.layer.0.convolution", f"{block}.layer.0.normalization"
    root = "ResNetForImageClassification"
    counts_padding = value("pool", lambda _: nn.AvgPool2d(3, 2, 1))
    fault = Fault(
        "padding-counted", counts_padding, "activations", "resnet.embedder.pooler", ["padding"]
    )
    yield from planted(resnet_with_average_pool(), [fault])
    yield from planted(
        resnet_in_mlx(),
        [
            Fault(
                "kernel-transposed",
                value("blocks.1.conv1.weight", lambda w: w.swapaxes(1, 2)),
                "activations",
                conv,
                ["transpose"],
            ),
            Fault(
                "patch-order",
                value("blocks.1.conv1.weight", lambda w: w.transpose(0, 3, 1, 2).reshape(w.shape)),
                "parameters",
                f"{conv}.weight",
                ["permutation"],
            ),
            Fault(
                "edge-padding",
                around("blocks.1.conv1", _pads_with_edges),
                "activations",
                conv,
                ["padding"],
            ),
            Fault(
                "uneven-padding",
                around("blocks.1.conv1", _pads_one_side),
                "activations",
                conv,
                ["shift"],
            ),
            Fault(
                "batch-norm-in-training",
                lambda model: model.blocks[1].bn1.train(),
                "activations",
                norm,
                ["setting"],
            ),
            Fault(
                "batch-norm-eps",
                value("blocks.1.bn1.eps", lambda _: 1e-3),
                "activations",
                norm,
                ["eps"],
                held_out=True,
            ),
            Fault(
                "last-relu-dropped",
                code("blocks.1", "return nn.relu(y + ", "return (y + "),
                "activations",
                block,
                ["activation"],
            ),
            Fault("sum-for-mean", code("", "x.mean(", "x.sum("), "activations", root, ["factor"]),
            Fault(
                "statistics-not-loaded",
                value("blocks.1.bn1.running_var", mx.ones_like),
                "parameters",
                f"{norm}.running_var",
                ["weights"],
            ),
        ],
    )
    yield from planted(
        resnet_in_linen(),
        [
            Fault(
                "same-padding",
                _block(
                    2, "self.channels, 3, self.stride)", "self.channels, 3, self.stride, 'SAME')"
                ),
                "activations",
                f"{strided}.layer.0.convolution",
                ["setting", "padding", "shift"],
            ),
            Fault(
                "leaky-relu",
                _block(1, "y = nn.relu(", "y = nn.leaky_relu("),
                "activations",
                block,
                ["activation"],
            ),
            Fault(
                "average-for-max-pool",
                _model("nn.max_pool", "nn.avg_pool"),
                "activations",
                "resnet.embedder",
                [],
            ),
            Fault(
                "channels-reversed",
                lambda given: {"pixels": given["pixels"][..., ::-1]},
                "inputs",
                "pixel_values",
                ["inputs"],
            ),
        ],
    )


def _pads_with_edges(_: Any, conv: Any, x: Any) -> Any:
    return mx.conv2d(mx.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="edge"), conv.weight)


def _pads_one_side(_: Any, conv: Any, x: Any) -> Any:
    return mx.conv2d(mx.pad(x, [(0, 0), (0, 2), (0, 2), (0, 0)]), conv.weight)


def _block(index: int, old: str, new: str) -> Plant:
    def plant(arguments: dict[str, Any]) -> dict[str, Any]:
        blocks = list(resnet_linen.ResNet.blocks)
        blocks[index] = edited(resnet_linen.Block, old, new)
        return arguments | {"model": resnet_linen.ResNet(tuple(blocks))}

    return plant


def _model(old: str, new: str) -> Plant:
    return lambda arguments: arguments | {"model": edited(resnet_linen.ResNet, old, new)()}

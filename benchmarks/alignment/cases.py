"""For each model: a reference, a correct port, and the port with a fault in its first layer."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.ports import decoders, encoder, resnet, resnet_linen, resnet_mlx
from benchmarks.ports.port import Port, edit, edited

Ports = Iterator[Port]
"""The reference, the correct port and the faulty one."""

_GROSS = "mx.roll(x, 1, axis=-1)"
# For each architecture: the module of the first layer to break, and how.
_DECODER_FAULTS: Mapping[str, tuple[str, str, str]] = {
    "llama": ("self_attn", "mask=mask", "mask=None"),
    "qwen2": ("mlp", "self.up_proj(x)", f"self.up_proj({_GROSS})"),
    "gemma2": ("self_attn", "queries * self.scale", "queries"),
    "phi3": ("mlp", "gate, x = mx.split", "x, gate = mx.split"),
    "gpt2": ("attn", "queries, keys, values = mx.split", "values, keys, queries = mx.split"),
    "gpt_neox": ("mlp", "nn.gelu_approx", "mx.tanh"),
    "mixtral": ("block_sparse_moe", "argpartition(-gates", "argpartition(gates"),
    "mamba": ("mixer", "-mx.exp(self.A_log)", "-mx.abs(self.A_log)"),
}


def _decoder(architecture: str, folder: Path) -> Ports:
    checkpoint, tokens = decoders.random_checkpoint(folder, architecture), decoders.random_tokens()
    yield decoders.in_torch(checkpoint, tokens)
    yield (port := decoders.in_mlx(checkpoint, tokens))
    module, old, new = _DECODER_FAULTS[architecture]
    edit(port.model.layers[0][module], old, new)
    yield port


def _resnet_mlx(_: Path) -> Ports:
    yield resnet.in_torch(resnet.images())
    yield (port := resnet_mlx.in_mlx(resnet.images()))
    edit(port.model.blocks[0], "self.conv1(x)", "self.conv1(x.swapaxes(1, 2))")
    yield port


def _resnet_linen(_: Path) -> Ports:
    yield resnet.in_torch(resnet.images())
    yield resnet_linen.in_linen(resnet.images())
    broken = edited(resnet_linen.Block, "y = nn.relu(", "y = nn.tanh(")
    blocks = (broken, *resnet_linen.ResNet.blocks[1:])
    yield resnet_linen.in_linen(resnet.images(), model=resnet_linen.ResNet(blocks))


def _encoder(_: Path, *, scanned: bool) -> Ports:
    inputs = encoder.batch()
    yield encoder.in_torch(inputs)
    yield encoder.in_linen(inputs, model=encoder.Encoder(scanned=scanned))
    broken: Any = edited(encoder.Layer, "x + self.attention()", "self.attention()")
    layers = (broken, *encoder.Encoder.layers[1:])
    yield encoder.in_linen(inputs, model=encoder.Encoder(layers, scanned))


CASES: Mapping[str, Callable[[Path], Ports]] = {
    **{name: partial(_decoder, name) for name in _DECODER_FAULTS},
    "resnet, MLX": _resnet_mlx,
    "resnet, linen": _resnet_linen,
    "MiniLM, linen": partial(_encoder, scanned=False),
    "MiniLM, scanned": partial(_encoder, scanned=True),
}

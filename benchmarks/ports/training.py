"""Training runs: the example scripts, a ResNet under SGD, and a language model's gradients."""

import contextlib
import io
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx import nn, optimizers

from benchmarks.ports import decoders, resnet, resnet_mlx
from benchmarks.ports.port import Port, executed, replaced

EXAMPLES = Path(__file__).parents[2] / "examples" / "training"
_SGD_STEPS = 3


def script(framework: str, dtype: str = "float32", seed: int = 0, steps: int = 5) -> str:
    """An example's source. PyTorch runs half precision under autocast, the others throughout."""
    source = (EXAMPLES / f"train_{framework}.py").read_text()
    source = replaced(source, "task.first_weights()", f"task.first_weights({seed})")
    source = replaced(source, "task.batches()", f"task.batches({seed}, {steps})")
    if dtype == "float32":
        return source
    if framework == "mlx":
        return replaced(source, "optimizer = ", f"model.set_dtype(mx.{dtype})\noptimizer = ")
    if framework == "flax":
        return replaced(source, "jax.numpy.asarray", f"lambda w: jax.numpy.asarray(w, '{dtype}')")
    for old, new in {
        "optimizer = ": "scaler = torch.amp.GradScaler('cpu', 1024.0)\noptimizer = ",
        "logits = model(torch.tensor(tokens))": (
            f"with torch.autocast('cpu', torch.{dtype}):\n"
            "        logits = model(torch.tensor(tokens)).float()"
        ),
        "loss.backward()": "scaler.scale(loss).backward()",
        "optimizer.step()": "scaler.step(optimizer)\n    scaler.update()",
    }.items():
        source = replaced(source, old, new)
    return source


def from_source(source: str) -> Port:
    def run() -> None:
        sys.path.insert(0, str(EXAMPLES))
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                executed(source, {"__name__": "__main__"})
        finally:
            sys.path.remove(str(EXAMPLES))

    return Port(source, run)


def resnet_in_torch(dtype: str = "float32", seed: int = 0) -> Port:
    model = resnet.torch_model(seed).train().to(getattr(torch, dtype))
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)

    def run() -> None:
        for pixels, labels in _labelled_images(seed):
            given = torch.from_numpy(pixels).permute(0, 3, 1, 2).to(model.dtype)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(given).logits, torch.tensor(labels)).backward()
            optimizer.step()

    return Port(model, run)


def resnet_in_mlx(dtype: str = "float32", seed: int = 0) -> Port:
    """The port's `model` has the optimizer as an attribute."""
    model = resnet_mlx.in_mlx(None, dtype, seed).model.train()
    model.optimizer = optimizers.SGD(0.02, momentum=0.9)

    def loss(pixels: Any, labels: Any) -> Any:
        return nn.losses.cross_entropy(model(pixels), labels, reduction="mean")

    def run() -> None:
        for pixels, labels in _labelled_images(seed):
            given = mx.array(pixels).astype(getattr(mx, dtype))
            _, gradients = nn.value_and_grad(model, loss)(given, mx.array(labels))
            model.optimizer.update(model, gradients)
            mx.eval(model.parameters())

    return Port(model, run)


def gradients_in_torch(checkpoint: Path, tokens: list[list[int]], dtype: str = "float32") -> Port:
    model, given = decoders.in_torch(checkpoint, tokens, dtype).model, torch.tensor(tokens)

    def run() -> None:
        logits = model(given[:, :-1], use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), given[:, 1:].flatten()).backward()

    return Port(model, run)


def gradients_in_mlx(checkpoint: Path, tokens: list[list[int]], dtype: str = "float32") -> Port:
    model, given = decoders.in_mlx(checkpoint, tokens, dtype).model, mx.array(tokens)

    def loss() -> Any:
        return nn.losses.cross_entropy(model(given[:, :-1]), given[:, 1:], reduction="mean")

    return Port(model, lambda: mx.eval(nn.value_and_grad(model, loss)()))


def _labelled_images(seed: int) -> list[tuple[Any, Any]]:
    labels = np.random.default_rng(seed).integers(resnet.CLASSES, size=(_SGD_STEPS, 8))
    return [(resnet.images(seed + n, batch=8, size=40), row) for n, row in enumerate(labels)]

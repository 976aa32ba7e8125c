"""A cross-entropy over chunks of the vocabulary, with padding and its own backward pass."""

from typing import Any

import numpy as np
import torch

from benchmarks.kernels.drawing import floats, normal, size, tensor


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Any, targets: Any) -> Any:
        peak = logits.amax(1, keepdim=True)
        total = sum((chunk - peak).exp().sum(1, keepdim=True) for chunk in logits.split(128, 1))
        log_total = peak + torch.log(total)
        is_real, places = (targets != -100)[:, None], targets.clamp(min=0)[:, None]
        context.save_for_backward(logits, log_total, is_real, places)
        return ((log_total - logits.gather(1, places)) * is_real)[:, 0]

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        logits, log_total, is_real, places = context.saved_tensors
        slopes = (logits - log_total).exp() - (torch.arange(logits.shape[1]) == places).float()
        return slopes * is_real * gradient[:, None], None


def candidate(logits: Any, targets: Any) -> Any:
    return Loss.apply(logits, targets)


def reference(logits: Any, targets: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def example() -> tuple[Any, ...]:
    return tensor(normal(8, 128), grad=True), torch.tensor([3, 90, 17, 127, -100, 64, 0, 55])


def draw(random: np.random.Generator) -> tuple[Any, ...]:
    rows, classes = size(random), size(random)
    targets = np.where(random.random(rows) < 0.2, -100, random.integers(classes, size=rows))
    return tensor(floats(random, rows, classes), grad=True), torch.tensor(targets)

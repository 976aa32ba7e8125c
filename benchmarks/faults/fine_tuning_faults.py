"""A transformers model that returns its own loss, against a loss written for mlx-lm."""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx import nn

from benchmarks.faults.model import FLOAT32, Case, Fault, Plant, Subject, planted
from benchmarks.faults.plants import text
from benchmarks.faults.subjects import checkpoint_of
from benchmarks.ports import decoders
from benchmarks.ports.port import Port, executed

_LENGTHS = np.array([[14], [9]])
_REAL = np.arange(14) < _LENGTHS
_TOKENS = np.array(decoders.random_tokens()) * _REAL
_PROMPT = 3
_LABELS = np.where(_REAL & (np.arange(14) >= _PROMPT), _TOKENS, -100)
_LOSS = """
def loss(model, tokens, lengths):
    positions = mx.arange(1, tokens.shape[1])
    counted = (positions >= prompt) & (positions < lengths)
    logits = model(tokens[:, :-1]).astype(mx.float32)
    losses = nn.losses.cross_entropy(logits, tokens[:, 1:]) * counted
    return losses.sum() / counted.sum()
"""


def cases() -> Iterator[Case]:
    subject = Subject("fine-tune", "", _in_torch, _in_mlx)
    accumulated = Subject("fine-tune", "accumulated", _row_by_row, _in_mlx)
    yield from (Case(s, dtype) for s in (subject, accumulated) for dtype in ("float32", "bfloat16"))
    mistakes = {
        "one-pad-counted": text("< lengths", "<= lengths"),
        "prompt-counted": text(">= prompt", ">= 0"),
        "mean-of-rows": text("sum() / counted.sum()", "sum(1) @ (0.5 / counted.sum(1))"),
    }
    faults = [
        Fault(n, plant, "loss", "loss", ["reduction"], FLOAT32) for n, plant in mistakes.items()
    ]
    yield from planted(subject, faults)


def _in_torch() -> Port:
    model = decoders.in_torch(checkpoint_of("llama", 0), []).model
    given = {"input_ids": _TOKENS, "attention_mask": _REAL.astype(np.int64), "labels": _LABELS}
    inputs = {name: torch.tensor(values) for name, values in given.items()}
    # A trainer divides the model's loss by its number of micro-batches, even if that is 1.
    return Port(model, lambda: (model(**inputs, use_cache=False).loss / 1).backward())


def _row_by_row() -> Port:
    """Each micro-batch is only as long as it needs to be."""
    model, count = _in_torch().model, int((_LABELS >= 0).sum())

    def run() -> None:
        for row, (length,) in enumerate(_LENGTHS):
            tokens, labels = (torch.tensor(x[None, row, :length]) for x in (_TOKENS, _LABELS))
            model(tokens, labels=labels, num_items_in_batch=count, use_cache=False).loss.backward()

    return Port(model, run)


def _in_mlx(dtype: str, plant: Plant) -> Port:
    model = decoders.in_mlx(checkpoint_of("llama", 0), [], dtype).model
    loss: Any = executed(plant(_LOSS), {"mx": mx, "nn": nn, "prompt": _PROMPT})["loss"]
    given = model, mx.array(_TOKENS), mx.array(_LENGTHS)
    return Port(model, lambda: mx.eval(nn.value_and_grad(model, loss)(*given)))

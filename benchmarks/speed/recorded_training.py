"""python -m benchmarks.speed.recorded_training MODEL FOLDER: prints seconds for a brief step."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import tracediff

STEPS = 1000
FULL_STEPS = 3
_REPEATS = 2


def decoder() -> tuple[Any, Callable[[], Any]]:
    """A language model of many small layers, which is the hard case for a recorder."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)

    def loss() -> Any:
        tokens = torch.randint(config.vocab_size, (4, 64))
        return model(tokens, labels=tokens).loss

    return model, loss


def classifier() -> tuple[Any, Callable[[], Any]]:
    """A ResNet, with its images, its running statistics and a loss outside the model."""
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 64, 128], depths=[2] * 4, layer_type="basic"
    )
    config.num_labels = 10
    model = transformers.ResNetForImageClassification(config)

    def loss() -> Any:
        images, labels = torch.randn(48, 3, 32, 32), torch.randint(config.num_labels, (48,))
        return torch.nn.functional.cross_entropy(model(images).logits, labels)

    return model, loss


MODELS = {"decoder": decoder, "classifier": classifier}


def seconds_for_each_step(name: str) -> float:
    torch.manual_seed(0)
    model, loss = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(FULL_STEPS + STEPS):
        if step == FULL_STEPS:
            start = time.process_time()
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return (time.process_time() - start) / STEPS


def main(name: str, folder: Path) -> None:
    torch.set_num_threads(1)  # Or idle threads would count in the CPU time.
    recorded, plain = [], []
    for _ in range(_REPEATS):
        plain.append(seconds_for_each_step(name))
        with tracediff.record(folder, force=True):
            recorded.append(seconds_for_each_step(name))
    print(min(recorded), min(plain))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

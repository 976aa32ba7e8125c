"""Saves one AdamW step of PyTorch and of optax as .npz files, with no use of tracediff."""

from pathlib import Path

import jax
import numpy as np
import optax
import torch

random = np.random.default_rng(0)
x, labels = random.standard_normal((32, 16), np.float32), random.integers(4, size=32)
shapes = {"hidden": (16, 24), "head": (24, 4)}
first = {name: 0.3 * random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def in_torch():
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in first.items()}
    optimizer = torch.optim.AdamW(weights.values(), lr=1e-3, weight_decay=1e-2)
    logits = torch.tanh(torch.tensor(x) @ weights["hidden"]) @ weights["head"]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
    loss.backward()
    optimizer.step()
    saved = {"logits": logits, "loss": loss}
    for name, weight in weights.items():
        saved |= {f"grads/{name}": weight.grad, f"params/{name}": weight}
        saved |= {f"optimizer/{name}/{key}": item for key, item in optimizer.state[weight].items()}
    return {key: tensor.detach().numpy() for key, tensor in saved.items()}


def in_optax():
    def forward(weights):
        logits = jax.numpy.tanh(x @ weights["hidden"]) @ weights["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    optimizer = optax.adamw(1e-3, weight_decay=1e-2)
    (loss, logits), grads = jax.value_and_grad(forward, has_aux=True)(first)
    updates, (adam, *_) = optimizer.update(grads, optimizer.init(first), first)
    saved = {"logits": logits, "loss": loss}
    for name, weight in optax.apply_updates(first, updates).items():
        state = {"exp_avg": adam.mu[name], "exp_avg_sq": adam.nu[name], "step": adam.count}
        saved |= {f"grads/{name}": grads[name], f"params/{name}": weight}
        saved |= {f"optimizer/{name}/{key}": item for key, item in state.items()}
    return saved


Path("traces/training_step").mkdir(parents=True, exist_ok=True)
np.savez("traces/training_step/torch.npz", **in_torch())
np.savez("traces/training_step/optax.npz", **in_optax())

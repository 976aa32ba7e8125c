"""The same transformer and training, in MLX."""

import mlx.core as mx
import task
from mlx import nn, optimizers


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(task.WIDTH), nn.LayerNorm(task.WIDTH)
        self.attention = nn.MultiHeadAttention(task.WIDTH, task.HEADS, bias=True)
        self.linear1 = nn.Linear(task.WIDTH, 4 * task.WIDTH)
        self.linear2 = nn.Linear(4 * task.WIDTH, task.WIDTH)

    def __call__(self, x):
        h = self.ln1(x)
        x = x + self.attention(h, h, h, mask="causal")
        return x + self.linear2(nn.gelu(self.linear1(self.ln2(x))))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(task.VOCABULARY, task.WIDTH)
        self.pe = nn.Embedding(task.LENGTH, task.WIDTH)
        self.layers = [Layer() for _ in range(task.DEPTH)]
        self.ln = nn.LayerNorm(task.WIDTH)
        self.out_proj = nn.Linear(task.WIDTH, task.VOCABULARY)

    def __call__(self, inputs):
        x = self.embedding(inputs) + self.pe(mx.arange(inputs.shape[1]))
        for layer in self.layers:
            x = layer(x)
        return self.out_proj(self.ln(x))


def load(model, weights):
    def put(layer, saved):
        layer.weight, layer.bias = map(mx.array, saved)

    model.embedding.weight = mx.array(weights["tokens"])
    model.pe.weight = mx.array(weights["positions"])
    put(model.ln, weights["norm"])
    put(model.out_proj, weights["head"])
    for layer, saved in zip(model.layers, weights["blocks"], strict=True):
        for part in ("query", "key", "value", "out"):
            put(layer.attention[f"{part}_proj"], saved[part])
        for ours, name in {
            "ln1": "norm1",
            "ln2": "norm2",
            "linear1": "up",
            "linear2": "down",
        }.items():
            put(layer[ours], saved[name])


def loss_fn(model, inputs, targets):
    return nn.losses.cross_entropy(model(inputs), targets, reduction="mean")


model = LanguageModel()
load(model, task.first_weights())
optimizer = optimizers.AdamW(
    task.LEARNING_RATE, weight_decay=task.WEIGHT_DECAY, bias_correction=True
)
loss_and_grads = nn.value_and_grad(model, loss_fn)

for inputs, targets in task.batches():
    loss, grads = loss_and_grads(model, mx.array(inputs), mx.array(targets))
    optimizer.update(model, grads)
    mx.eval(model.parameters(), optimizer.state)
    print(f"loss {loss.item():.5f}")

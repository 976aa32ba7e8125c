"""A small transformer trained with AdamW, in PyTorch. It knows nothing of tracediff."""

import task
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(task.WIDTH), nn.LayerNorm(task.WIDTH)
        self.qkv = nn.Linear(task.WIDTH, 3 * task.WIDTH)
        self.out = nn.Linear(task.WIDTH, task.WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(task.WIDTH, 4 * task.WIDTH), nn.GELU(), nn.Linear(4 * task.WIDTH, task.WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, task.HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(task.VOCABULARY, task.WIDTH)
        self.positions = nn.Parameter(torch.zeros(task.LENGTH, task.WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(task.DEPTH)))
        self.norm = nn.LayerNorm(task.WIDTH)
        self.head = nn.Linear(task.WIDTH, task.VOCABULARY)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.positions)))


def load(model, weights):
    def put(layer, *parts):
        layer.weight.data, layer.bias.data = (
            torch.cat([torch.tensor(part[n]) for part in parts]) for n in (0, 1)
        )

    model.embed.weight.data = torch.tensor(weights["tokens"])
    model.positions.data = torch.tensor(weights["positions"])
    put(model.norm, weights["norm"])
    put(model.head, weights["head"])
    for block, saved in zip(model.blocks, weights["blocks"], strict=True):
        put(block.qkv, saved["query"], saved["key"], saved["value"])
        layers = block.norm1, block.norm2, block.out, block.mlp[0], block.mlp[2]
        for layer, name in zip(layers, ("norm1", "norm2", "out", "up", "down"), strict=True):
            put(layer, saved[name])


model = Transformer()
load(model, task.first_weights())
optimizer = torch.optim.AdamW(
    model.parameters(), task.LEARNING_RATE, weight_decay=task.WEIGHT_DECAY
)

for tokens, targets in task.batches():
    logits = model(torch.tensor(tokens))
    loss = functional.cross_entropy(logits.flatten(0, 1), torch.tensor(targets).flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.5f}")

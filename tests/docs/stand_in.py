"""Stands in for every script that the manual names. It has the modules that the manual names."""

from collections import OrderedDict

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.o_proj = nn.Linear(16, 16)

    def forward(self, x):
        return self.o_proj(x.tanh())


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = Attention()

    def forward(self, x):
        return x + self.self_attn(x) / 4


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer() for _ in range(18)))
        self.norm = nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.layers(x))


def seeded_model():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(model=Body()))


def seeded_tokens(length):
    return torch.randn(2, length, 16, generator=torch.Generator().manual_seed(0))


def train_step(model, batch):
    return model(batch)


if __name__ == "__main__":
    train_step(seeded_model(), seeded_tokens(8))

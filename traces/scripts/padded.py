"""One step of AdamW on a padded batch, with tensors that are large enough to be sketched."""

import os

import numpy as np
import torch
from torch import nn

BATCH, LENGTH, WIDTH, VOCABULARY = 3, 16, 24, 40
random = np.random.RandomState(0)  # NumPy promises that its stream will never change.


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.softmax = nn.Softmax(-1)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens, attention_mask):
        x = self.embed(tokens)
        scores = self.query(x) @ x.mT / WIDTH**0.5
        visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
        return self.head(x + self.softmax(scores.masked_fill(~visible, -1e9)) @ x)


model = Attention()
for weight in model.parameters():
    weight.data = torch.tensor(0.3 * random.standard_normal(weight.shape), dtype=torch.float32)
model.to(getattr(torch, os.environ.get("DTYPE", "float32")))
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

tokens = torch.tensor(random.randint(VOCABULARY, size=(BATCH, LENGTH)))
mask = torch.arange(LENGTH) < torch.tensor([[16], [11], [5]])
nn.functional.cross_entropy(model(tokens, mask)[mask].float(), tokens[mask]).backward()
optimizer.step()

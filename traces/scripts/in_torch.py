"""Two steps of AdamW on a tiny classifier, in PyTorch."""

import problem
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(problem.INPUTS, problem.WIDTH)
        self.norm = nn.LayerNorm(problem.WIDTH)
        self.head = nn.Linear(problem.WIDTH, problem.CLASSES)

    def forward(self, x):
        return self.head(self.norm(torch.tanh(self.up(x))))


model = Classifier()
model.load_state_dict({name: torch.tensor(value) for name, value in problem.WEIGHTS.items()})
optimizer = torch.optim.AdamW(
    model.parameters(), problem.LEARNING_RATE, weight_decay=problem.WEIGHT_DECAY
)

for x, labels in problem.BATCHES:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(labels)).backward()
    optimizer.step()

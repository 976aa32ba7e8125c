"""The same classifier and training, in MLX."""

import mlx.core as mx
import problem
from mlx import nn, optimizers


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(problem.INPUTS, problem.WIDTH)
        self.norm = nn.LayerNorm(problem.WIDTH)
        self.head = nn.Linear(problem.WIDTH, problem.CLASSES)

    def __call__(self, x):
        return self.head(self.norm(mx.tanh(self.up(x))))


def loss_fn(model, x, labels):
    return nn.losses.cross_entropy(model(x), labels, reduction="mean")


model = Classifier()
model.load_weights([(name, mx.array(value)) for name, value in problem.WEIGHTS.items()])
optimizer = optimizers.AdamW(
    problem.LEARNING_RATE, weight_decay=problem.WEIGHT_DECAY, bias_correction=True
)

for x, labels in problem.BATCHES:
    _, grads = nn.value_and_grad(model, loss_fn)(model, mx.array(x), mx.array(labels))
    optimizer.update(model, grads)
    mx.eval(model.parameters(), optimizer.state)

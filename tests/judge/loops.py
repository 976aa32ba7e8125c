"""A small training loop, with a place for a fault at each of its turns."""

import torch
from torch import nn

import tracediff

WIDTH = 16


def classifier(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.Tanh(), nn.Linear(64, 10)).to(dtype)


def batch(step, rows=8):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(rows, WIDTH, generator=generator)
    return x, torch.randint(10, (rows,), generator=generator)


def loss_on(model, x, y):
    return nn.functional.cross_entropy(model(x.to(model[0].weight.dtype)).float(), y)


def nothing(*_):
    pass


def train(
    path,
    *,
    steps=8,
    dtype=torch.float32,
    data=batch,
    before_update=nothing,
    after_update=nothing,
    at_end=nothing,
    optimizer=torch.optim.AdamW,
    **settings,
):
    model = classifier(dtype)
    optimizer = optimizer(model.parameters(), **{"lr": 1e-2} | settings)
    with tracediff.record(path):
        for step in range(steps):
            optimizer.zero_grad()
            loss_on(model, *data(step)).backward()
            with torch.no_grad():
                before_update(step, model, optimizer)
                optimizer.step()
                after_update(step, model, optimizer)
        with torch.no_grad():
            at_end(model)
    return path


def only_at(chosen, action):
    return lambda step, model, optimizer: action(model, optimizer) if step == chosen else None


def outcome(reference, candidate):
    """The verdict and, if there is one, the stage and step of the first divergence."""
    report = tracediff.compare(reference, candidate)
    first = report.first_divergence
    return (report.verdict, first.stage, first.step) if first else report.verdict

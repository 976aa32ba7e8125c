"""Small programs whose ends vary, and ways to judge two of them."""

import torch
from torch import nn

import tracediff


def classifier():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 6))
    return model.requires_grad_(False), torch.randn(24, 16) * 3


def recorded(path, main, *arguments):
    with tracediff.record(path):
        main(*arguments)
    return path


def compared(folder, reference, candidate):
    """Each program is a function, followed by its arguments."""
    return tracediff.compare(recorded(folder / "a", *reference), recorded(folder / "b", *candidate))


def results(path):
    return {entry.name: entry for entry in tracediff.open(path) if entry.stage == "results"}

"""Ways to make a small pair, and to get its verdict."""

import copy

import numpy as np
import torch
from torch import nn

import tracediff
from tests.golden.commands import archived
from tests.toys import logged, run

HALF = torch.bfloat16
VALUES, NOISE = np.random.default_rng(0).standard_normal((2, 64, 64))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class Code(nn.Module):
    """A module that runs a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def seeded(build, *arguments):
    torch.manual_seed(0)
    return build(*arguments)


def verdict(reference, candidate, *, sketch=False, **options):
    if sketch:
        reference = archived(reference, reference.with_suffix(".zip"), "--sketch")
    return tracediff.compare(reference, candidate, **options).verdict


def of_models(folder, model, x, dtype=torch.float32, change=None, *, sketch=False, **options):
    """The verdict on a copy of a model, in `dtype` and after `change`."""
    port = copy.deepcopy(model).to(dtype)
    if change:
        with torch.no_grad():
            change(port)
    reference = run(folder / "a", model, x, **options)
    return verdict(reference, run(folder / "b", port, x.to(dtype), **options), sketch=sketch)


def of_functions(folder, reference, candidate, x, dtype=torch.float32, before=None, **options):
    """The verdict on two functions, each as the last module of a model."""
    model = nn.Sequential(before or nn.Identity(), Code(reference))
    change = lambda port: setattr(port[1], "function", candidate)  # noqa: E731
    return of_models(folder, model, x, dtype, change, **options)


def of_dumps(folder, reference, candidate, stage="activations", **options):
    """The verdict on two sets of tensors that were logged by hand."""
    sides = {"a": reference, "b": candidate}
    traces = (logged(folder / name, stage, **tensors) for name, tensors in sides.items())
    return verdict(*traces, **options)


def looped_sum(x):
    """Over the last axis, one float32 term after another as a plain C loop does."""
    total = x.sum(-1)
    looped = torch.tensor(np.cumsum(x.detach().numpy(), -1)[..., -1])
    return looped + (total - total.detach())


def leaking(share):
    """A fault that mixes each channel into the next, and so is no plain factor."""
    return lambda y: y + share * y.roll(1, -1)

"""Small PyTorch models to record, and traces of tensors named by hand."""

import copy

import torch
from torch import nn

import tracediff

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.function = nn.functional.gelu

    def forward(self, x):
        return x + self.down(self.function(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.embed = nn.Embedding(40, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 40)

    def forward(self, tokens, attention_mask=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def net(depth=3, seed=0):
    torch.manual_seed(seed)
    model = Net(depth)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def tokens(batch=2, length=10, seed=0):
    return torch.randint(40, (batch, length), generator=torch.Generator().manual_seed(seed))


def after(module, change):
    """Make a module return `change(its output)`."""
    module.register_forward_hook(lambda _, __, output: change(output))


def run(path, model, *args, **options):
    with tracediff.record(path, **options), torch.no_grad():
        model(*(args or [tokens()]))
    return path


def compared(folder, plant=None, dtype=torch.float32, model=None, args=(), **options):
    """The report on a model against a copy of it that `plant` has changed."""
    model = net() if model is None else model
    port = copy.deepcopy(model).to(dtype)
    if plant:
        with torch.no_grad():
            plant(port)
    cast = [x.to(dtype) if x.is_floating_point() else x for x in args]
    traces = run(folder / "reference", model, *args), run(folder / "candidate", port, *cast)
    return tracediff.compare(*traces, **options)


def logged(path, stage="activations", **tensors):
    with tracediff.record(path):
        for name, tensor in tensors.items():
            tracediff.log(name, tensor, stage)
    return path


def statuses(report):
    return {tensor["reference"]: tensor["status"] for tensor in report.to_dict()["tensors"]}

"""One small model, trained on one device or shared out in any of five ways.

python sharded.py
torchrun --nproc-per-node 2 sharded.py ddp|by-hand|fsdp|dtensor|megatron
"""

import sys

import torch
from torch import distributed, nn
from torch.nn import functional

VOCABULARY, WIDTH, HEAD, BATCH, LENGTH, STEPS = 37, 32, 8, 8, 6, 2
DTYPE = torch.float32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(functional.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), MLP()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def summed(x):
    x = x.detach().clone()
    distributed.all_reduce(x)
    return x


def share(weight, axis, sections=1):
    parts = [section.chunk(ranks, axis)[rank] for section in weight.chunk(sections, axis)]
    return nn.Parameter(torch.cat(parts, axis).detach())


class ColumnParallel(nn.Module):
    def __init__(self, whole, sections=1):
        super().__init__()
        self.weight, self.bias = share(whole.weight, 0, sections), share(whole.bias, 0, sections)

    def forward(self, x):
        x = x.clone()
        x.register_hook(summed)
        return functional.linear(x, self.weight, self.bias)


class RowParallel(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.weight, self.bias = share(whole.weight, 1), whole.bias

    def forward(self, x):
        partial = functional.linear(x, self.weight)
        # The sum's value, with its gradient going to this rank's term.
        return summed(partial) + (partial - partial.detach()) + self.bias


def shared_out(model, way):
    if way == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if way == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for module in (*model.blocks, model):
            fully_shard(module)
    if way == "dtensor":
        from torch.distributed.tensor import parallel

        mesh = distributed.init_device_mesh("cpu", (ranks,))
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        for block in model.blocks:
            parallel.parallelize_module(block.mlp, mesh, plan)
    if way == "megatron":
        for block in model.blocks:
            attention, mlp = block.attention, block.mlp
            attention.qkv, attention.out = (
                ColumnParallel(attention.qkv, 3),
                RowParallel(attention.out),
            )
            mlp.up, mlp.down = ColumnParallel(mlp.up), RowParallel(mlp.down)
    return model


way = sys.argv[1] if sys.argv[1:] else "single"
rank, ranks = 0, 1
if way != "single":
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
model = shared_out(Transformer().to(DTYPE), way)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

data = torch.Generator().manual_seed(1)
for tokens in torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1), generator=data):
    if way in ("ddp", "by-hand", "fsdp"):
        tokens = tokens.chunk(ranks)[rank]
    logits = model(tokens[:, :-1])
    loss = functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    for parameter in model.parameters() if way == "by-hand" else ():
        distributed.all_reduce(parameter.grad)
        parameter.grad /= ranks
    optimizer.step()

if way != "single":
    distributed.destroy_process_group()

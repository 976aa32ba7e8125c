"""A two-layer encoder in float32, against itself with each block replaced by a bfloat16 kernel."""

import copy

import torch
from torch import nn
from torch.nn import functional

import tracediff

WIDTH, HEADS, VOCABULARY = 64, 4, 100


def attend(qkv, mask):
    q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
    return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x, mask):
        x = x + self.out(attend(self.qkv(self.norm1(x)), mask))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, tokens, attention_mask):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, attention_mask)
        return self.head(x)


def whole_block(x, mask, weights):
    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    normed = functional.layer_norm(x, [WIDTH], *layer("norm1"))
    x = x + functional.linear(attend(functional.linear(normed, *layer("qkv")), mask), *layer("out"))
    hidden = functional.linear(functional.layer_norm(x, [WIDTH], *layer("norm2")), *layer("up"))
    x = x + functional.linear(functional.gelu(hidden), *layer("down"))
    return x * mask[..., None]  # Like many kernels, it does not compute the padded positions.


class Launcher:
    """Stands for an NKI or Triton kernel: it has no name, and is called only with a grid."""

    def __getitem__(self, cores):
        return whole_block


def block_in_float32(x, mask, weights):
    return whole_block(x.float(), mask, {name: weight.float() for name, weight in weights.items()})


fused_block = tracediff.kernel(Launcher(), name="fused_block")


class FusedBlock(Block):
    def forward(self, x, mask):
        weights = {name: weight.bfloat16() for name, weight in self.named_parameters()}
        return fused_block[2](x.bfloat16(), mask, weights).float()


torch.manual_seed(0)
reference = Encoder()
port = copy.deepcopy(reference)
for block in port.blocks:
    block.__class__ = FusedBlock
tokens = torch.randint(VOCABULARY, (3, 16))
real = torch.arange(16) < torch.tensor([[16], [11], [5]])

# First the kernel alone, on many batch sizes, lengths, values and layouts.
weights = {name: w.detach().bfloat16() for name, w in reference.blocks[0].named_parameters()}
example = torch.randn(3, 16, WIDTH).bfloat16(), real, weights
sizes = {"arg0.shape[0]": [1, 3], "arg0.shape[1]": [1, 15, 16, 17, 65]}
traces = "traces/fused_encoder/block", "traces/fused_encoder/kernel"
for trace, block in zip(traces, (block_in_float32, fused_block[2]), strict=True):
    with tracediff.record(trace, force=True):
        tracediff.sweep(block, *example, name="block", fixed=2, sizes=sizes)
print(alone := tracediff.compare(*traces), end="\n\n")

# Then in its model.
traces = "traces/fused_encoder/float32", "traces/fused_encoder/kernels"
for trace, model in zip(traces, (reference, port), strict=True):
    with tracediff.record(trace, force=True), torch.no_grad():
        model(tokens, real)

report = tracediff.compare(*traces, tol=["activations:rel_l2=2e-2", "logits:max_abs=0.1"])
print(report)
raise SystemExit(not (alone.passed and report.passed))

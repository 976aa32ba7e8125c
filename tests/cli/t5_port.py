"""A small T5 in transformers, and a port to MLX with its own names, nesting and order of calls.

Its arguments are `reference`, or words that say what the port has not loaded or gets wrong.
"""

import re
import sys

import numpy as np

WORDS = set(sys.argv[1:])
VOCABULARY, WIDTH, HEADS, HIDDEN, BLOCKS, BUCKETS = 50, 16, 2, 24, 6, 8
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(1, 5))
PROJECTIONS = ("w1", "w2", "w3", "w4") if "numbered" in WORDS else ("query", "key", "value", "out")
NAMES = {
    r"layer\.0\.SelfAttention\.relative_attention_bias": "positions",
    r"layer\.0\.SelfAttention": "attend",
    r"layer\.0\.layer_norm": "ln1",
    r"layer\.1\.layer_norm": "ln2",
    r"layer\.1\.DenseReluDense\.wi": "fc1",
    r"layer\.1\.DenseReluDense\.wo": "fc2",
    r"encoder\.block\.0\.positions": "positions",
    r"encoder\.block": "layers",
    r"encoder\.final_layer_norm": "ln",
    r"shared": "wte",
    **{rf"\.{letter}\.": f".{name}." for letter, name in zip("qkvo", PROJECTIONS, strict=True)},
}


def original():
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=WIDTH // HEADS,
        d_ff=HIDDEN,
        num_layers=BLOCKS,
        num_heads=HEADS,
        relative_attention_num_buckets=BUCKETS,
    )
    model, random = transformers.T5EncoderModel(config).eval(), np.random.default_rng(1)
    for weight in model.parameters():
        weight.data = torch.tensor(random.normal(0, 0.4, weight.shape).astype("f4"))
    return model


def reference():
    import torch

    with torch.no_grad():
        original()(torch.tensor(TOKENS))


def port():
    import mlx.core as mx
    from mlx import nn

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            for name in PROJECTIONS:
                setattr(self, name, nn.Linear(WIDTH, WIDTH, bias=False))
            if "fused" in WORDS:
                self.query = self.key = self.value = None
                self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)

        def __call__(self, x, bias):
            query, key, value, out = (getattr(self, name) for name in PROJECTIONS)
            if "fused" in WORDS:
                q, k, v = mx.split(self.qkv(x), 3, axis=-1)
            elif "keys-first" in WORDS:
                k, v, q = key(x), value(x), query(x)
            else:
                q, k, v = query(x), key(x), value(x)
            q, k, v = (y.reshape(1, -1, HEADS, WIDTH // HEADS).swapaxes(1, 2) for y in (q, k, v))
            scores = q @ k.swapaxes(2, 3) * (0.5 if "scaled" in WORDS else 1)
            mixed = mx.softmax(scores + bias, axis=-1) @ v
            return out(mixed.swapaxes(1, 2).reshape(x.shape))

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.attend = Attention()
            self.ln1, self.ln2 = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
            self.fc1, self.fc2 = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)

        def __call__(self, x, bias):
            x = x + self.attend(self.ln1(x), bias)
            return x + self.fc2(nn.relu(self.fc1(self.ln2(x))))

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.wte, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(BUCKETS, HEADS)
            self.layers = [Layer() for _ in range(1 if "short" in WORDS else BLOCKS)]
            self.ln = nn.RMSNorm(WIDTH, 1e-6)

        def __call__(self, tokens):
            places = mx.arange(tokens.shape[1])
            ahead = places[None] - places[:, None]
            buckets = (ahead > 0) * (BUCKETS // 2) + mx.minimum(mx.abs(ahead), 2)
            x, bias = self.wte(tokens), self.positions(buckets).transpose(2, 0, 1)
            for layer in self.layers:
                x = layer(x, bias)
            return x if "short" in WORDS else self.ln(x)

    model, weights = Encoder(), []
    for name, weight in original().named_parameters():
        for pattern, own in NAMES.items():
            name = re.sub(pattern, own, name)
        if not any(f"no-{part}" in WORDS for part in ("weights", *name.split("."))):
            weights.append((name, mx.array(weight.detach().numpy())))
    model.load_weights(weights, strict=False)
    mx.eval(model(mx.array(TOKENS)))


if __name__ == "__main__":
    reference() if "reference" in WORDS else port()

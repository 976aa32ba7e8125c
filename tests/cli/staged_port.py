"""A small model in PyTorch, and its port to MLX at each stage of being written.

Its arguments are `reference`, or words that say what the port lacks or gets wrong.
"""

import sys

import numpy as np

WORDS = set(sys.argv[1:])
WIDTH, HIDDEN, BLOCKS = 16, 40, 3
TOKENS = np.random.default_rng(0).integers(50, size=(1, 7))


def weights():
    shapes = {"embed.weight": (50, WIDTH), "head.weight": (50, WIDTH)}
    for n in range(BLOCKS):
        shapes[f"blocks.{n}.norm.weight"] = (WIDTH,)
        shapes[f"blocks.{n}.up.weight"] = (HIDDEN, WIDTH)
        shapes[f"blocks.{n}.down.weight"] = (WIDTH, HIDDEN)
    random = np.random.default_rng(1)
    return {name: random.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}


def reference():
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
            self.up, self.down = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)

        def forward(self, x):
            return x + self.down(self.up(self.norm(x)).relu())

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(50, WIDTH)
            self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
            self.head = nn.Linear(WIDTH, 50, False)

        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    model = Model()
    model.load_state_dict({name: torch.tensor(x) for name, x in weights().items()})
    with torch.no_grad():
        model(torch.tensor(TOKENS))


def port():
    import mlx.core as mx
    from mlx import nn

    class Layer(nn.Module):
        def __init__(self, number):
            super().__init__()
            self._number, self.ln = number, nn.RMSNorm(WIDTH)
            self.fc1, self.fc2 = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)

        def __call__(self, x):
            if self._number and "stub" in WORDS:
                return x
            if self._number and "raises" in WORDS:
                raise NotImplementedError
            hidden = self.fc1(self.ln(x))
            hidden = nn.gelu(hidden) if "wrong" in WORDS else mx.maximum(hidden, 0)
            if self._number and "crash" in WORDS:
                hidden = hidden[..., :WIDTH]
            return self.fc2(hidden) if "no-residual" in WORDS else x + self.fc2(hidden)

    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(50, WIDTH)
            self.layers = [Layer(n) for n in range(1 if "short" in WORDS else BLOCKS)]
            self.out = None if WORDS & {"short", "stub"} else nn.Linear(WIDTH, 50, False)

        def __call__(self, tokens):
            x = self.table(tokens)
            for layer in self.layers:
                x = layer(x)
            if "scaled" in WORDS:
                return 1.001 * x
            return self.out(x) if self.out else x

    mx.random.seed(0)
    model, own = Port(), weights()
    names = {"embed": "table", "head": "out", "blocks": "layers", "norm": "ln"}
    names |= {"up": "fc1", "down": "fc2"}
    own = {".".join(names.get(x, x) for x in key.split(".")): w for key, w in own.items()}
    own = {key: w for key, w in own.items() if not ("half-loaded" in WORDS and "1.fc2" in key)}
    own = {k: w for k, w in own.items() if "short" not in WORDS or k[7] not in "12"}
    if "unloaded" not in WORDS:
        model.load_weights(
            [(key, mx.array(w)) for key, w in own.items() if model.out or key[0] != "o"],
            strict=False,
        )
    mx.eval(model(mx.array(TOKENS)))


if __name__ == "__main__":
    reference() if "reference" in WORDS else port()

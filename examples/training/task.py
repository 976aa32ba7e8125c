"""What the three training scripts share: the sizes, the first weights and the batches."""

import numpy as np

VOCABULARY, LENGTH, WIDTH, HEADS, DEPTH = 50, 12, 32, 4, 2
BATCH, STEPS = 6, 5
LEARNING_RATE, WEIGHT_DECAY = 1e-3, 1e-2


def first_weights(seed=0):
    """Each layer's weight, as [out, in], and its bias."""
    random = np.random.default_rng(seed)

    def normal(*shape, scale):
        return (scale * random.standard_normal(shape)).astype(np.float32)

    def linear(given, made):
        return normal(made, given, scale=given**-0.5), normal(made, scale=0.1)

    def norm():
        return 1 + normal(WIDTH, scale=0.1), normal(WIDTH, scale=0.1)

    def block():
        attention = {part: linear(WIDTH, WIDTH) for part in ("query", "key", "value", "out")}
        mlp = {"up": linear(WIDTH, 4 * WIDTH), "down": linear(4 * WIDTH, WIDTH)}
        return {"norm1": norm(), "norm2": norm(), **attention, **mlp}

    return {
        "tokens": normal(VOCABULARY, WIDTH, scale=1.0),
        "positions": normal(LENGTH, WIDTH, scale=0.5),
        "blocks": [block() for _ in range(DEPTH)],
        "norm": norm(),
        "head": linear(WIDTH, VOCABULARY),
    }


def batches(seed=0, steps=STEPS):
    """Counting by a random stride. The target is the next number."""
    random = np.random.default_rng(seed)
    for _ in range(steps):
        start, stride = (
            random.integers(VOCABULARY, size=(BATCH, 1)),
            random.integers(1, 4, (BATCH, 1)),
        )
        sequence = (start + stride * np.arange(LENGTH + 1)) % VOCABULARY
        yield sequence[:, :-1], sequence[:, 1:]

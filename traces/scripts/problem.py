"""The first weights and the batches that the three scripts share."""

import numpy as np

INPUTS, WIDTH, CLASSES, BATCH, STEPS = 6, 12, 4, 8, 2
LEARNING_RATE, WEIGHT_DECAY = 1e-2, 1e-2

# NumPy promises that this generator's stream will never change.
_random = np.random.RandomState(0)


def _normal(*shape, scale=1.0):
    return (scale * _random.standard_normal(shape)).astype(np.float32)


WEIGHTS = {
    "up.weight": _normal(WIDTH, INPUTS, scale=0.4),
    "up.bias": _normal(WIDTH, scale=0.1),
    "norm.weight": 1 + _normal(WIDTH, scale=0.1),
    "norm.bias": _normal(WIDTH, scale=0.1),
    "head.weight": _normal(CLASSES, WIDTH, scale=0.3),
    "head.bias": _normal(CLASSES, scale=0.1),
}
BATCHES = [(_normal(BATCH, INPUTS), _random.randint(CLASSES, size=BATCH)) for _ in range(STEPS)]

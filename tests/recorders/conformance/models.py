"""Tiny models whose numbers are small multiples of 1/8, so that no library rounds them."""

import numpy as np

X = np.array([[1, -2, 0.5], [0.25, 3, -1]], np.float32)
FIRST = np.array([[1, 0.5, 0], [-1, 2, 0.25], [0.5, 0, 1]], np.float32)
SECOND = np.array([[0.5, 1, -1], [0, 0.25, 2], [1, -0.5, 0]], np.float32)


def _project(self, x):
    return x @ self.weight


def in_sequence(self, x):
    return self.second(self.first(x))


def linear(library, weight):
    return library.module(_project, weight=weight)


def two_layers(library, forward=in_sequence, **more):
    layers = {"first": linear(library, FIRST), "second": linear(library, SECOND)}
    return library.module(forward, **layers, **more)


def half_square(model, x):
    y = model(x)
    return (y * y).sum() / 2


def gradients(x=X):
    """Those of `half_square` for `two_layers`."""
    y = x @ FIRST @ SECOND
    return {"first.weight": x.T @ y @ SECOND.T, "second.weight": (x @ FIRST).T @ y}

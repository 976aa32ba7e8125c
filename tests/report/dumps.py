"""Small dumps to compare, and the command to compare them with."""

import numpy as np
from click.testing import CliRunner

from tracediff.cli import main

VALUES = np.random.default_rng(0).normal(size=(12, 12)).astype(np.float32)


def dump(folder, name, /, **tensors):
    np.savez(folder / f"{name}.npz", **tensors)
    return str(folder / f"{name}.npz")


def compare(*args):
    return CliRunner().invoke(main, ["compare", *map(str, args)], catch_exceptions=False)

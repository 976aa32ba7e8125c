"""Small dumps to compare, and the command to compare them with."""

import numpy as np
from click.testing import CliRunner

from tracediff.cli import main

VALUES = np.random.default_rng(0).normal(size=(12, 12)).astype(np.float32)
HOSTILE = (
    "</script><img src=x onerror=alert(1)> ``a\\|b` *c* [d](e) @f &lt; {{7}}]]>\x1b[2J\n\u202e"
)
SPELT = HOSTILE.replace("\x1b", r"\x1b").replace("\n", r"\n").replace("\u202e", r"\u202e")


def dump(folder, name, /, **tensors):
    np.savez(folder / f"{name}.npz", **tensors)
    return str(folder / f"{name}.npz")


def compare(*args):
    return CliRunner().invoke(main, ["compare", *map(str, args)], catch_exceptions=False)

"""Runs the command in this process, and makes the traces that the tests keep."""

import numpy as np
from click.testing import CliRunner

import tracediff
from tracediff.cli import main


def run(*words, status=0):
    """What the command printed. `status` is one exit status, or those that are allowed."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert "Traceback" not in result.output, result.output
    assert result.exit_code in np.ravel(status), result.output
    return result.output


def archived(source, destination, *options):
    run("archive", source, destination, *options)
    return destination


def some_tensors(count=6, seed=0):
    random = np.random.default_rng(seed)
    return {f"layer{n}": random.standard_normal((n + 2, 16), np.float32) for n in range(count)}


def contents(path):
    return [
        (e.name, e.stage, e.step, e.dtype, e.shape, None if e.absent else e.read().tobytes())
        for e in tracediff.open(path)
    ]

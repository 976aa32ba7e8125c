"""Real models, recorded and compared as the README says."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import tracediff
from tests.trace.building import read_with_stock_zarr

pytestmark = pytest.mark.slow

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
EXAMPLES = Path(__file__).parents[2] / "examples"


def command(*args):
    program = [sys.executable, "-m", "tracediff", *map(str, args)]
    return subprocess.run(program, capture_output=True, text=True)


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    folder, paths = tmp_path_factory.mktemp("pretrained"), {}

    def record(*args):
        if args not in paths:
            paths[args] = folder / str(len(paths))
            result = command("record", "-o", paths[args], *args)
            assert result.returncode == 0, result.stderr
        return paths[args]

    yield record
    shutil.rmtree(folder)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("model", "pairs"), [(SMOLLM2, 1100), (DISTILGPT2, 190)])
def test_pytorch_and_mlx_agree(record, model, pairs, dtype):
    reference = record("--model", model, "--backend", "torch")
    candidate = record("--model", model, "--backend", "mlx", "--dtype", dtype)
    result = command("compare", reference, candidate, "--json", "-")
    assert result.returncode == 0
    assert json.loads(result.stdout)["coverage"]["paired"] >= pairs


def test_a_wrong_rope_base_fails_at_that_layers_attention(record):
    reference = record("--model", SMOLLM2, "--backend", "torch")
    first = tracediff.compare(reference, record(EXAMPLES / "wrong_rope_base.py")).first_divergence
    assert (first.reference, first.candidate) == ("model.layers.17.self_attn",) * 2
    assert first.kind == "position"
    assert "base is 10000 here, and 100000 in the other layers" in first.evidence


def test_stock_zarr_reads_a_recording(record):
    path = record("--model", DISTILGPT2, "--backend", "torch")
    arrays = read_with_stock_zarr(zarr.open(path, mode="r"), path / "index/rank-0.jsonl")
    [entry] = [entry for entry in tracediff.open(path) if entry.name == "transformer.ln_f:output"]
    assert np.array_equal(arrays[entry.name], entry.read())


def test_generation_is_compared_token_by_token(record):
    options = "--model", DISTILGPT2, "--prompt", "The river rose", "--generate", 3, "--backend"
    report = tracediff.compare(record(*options, "torch"), record(*options, "mlx"))
    assert report.passed
    assert report.to_dict()["stages"]["logits"]["paired"] == 4

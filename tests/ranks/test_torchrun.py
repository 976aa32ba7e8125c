"""Both ways of starting a recording with torchrun. Every rendezvous is through a file."""

import os
import subprocess
import sys

import pytest

import tracediff
from benchmarks.ports.sharded import LOOPBACK
from tests.golden.commands import run

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, torch
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
if ranks > 1:
    store = "file://" + sys.argv[1]
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
model(torch.randn(6, 4).chunk(ranks)[rank]).square().mean().backward()
if ranks > 1:
    for parameter in model.parameters():
        torch.distributed.all_reduce(parameter.grad)
        parameter.grad /= ranks
    torch.distributed.destroy_process_group()
"""
TORCHRUN = "torch.distributed.run"


@pytest.fixture
def python(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    variables = {"GLOO_SOCKET_IFNAME": LOOPBACK, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}

    def python(*words):
        command = [sys.executable, "-m", *map(str, words)]
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )

    return python


def two_workers(rendezvous):
    store = "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={rendezvous}"
    return "--nproc-per-node=2", "--local-addr=127.0.0.1", *store


def test_either_command_gives_one_trace_and_force_replaces_it(tmp_path, python, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    with tracediff.record(tmp_path / "single"):
        exec(SCRIPT, {})

    record = "tracediff", "record", "-o", "trace"
    inside = python(
        TORCHRUN, *two_workers(tmp_path / "a"), "-m", *record, "train.py", tmp_path / "b"
    )
    assert inside.returncode == 0, inside.stderr
    assert tracediff.open(tmp_path / "trace").ranks == 2
    tracediff.assert_close(tmp_path / "single", tmp_path / "trace", strict=True)

    options = "--force", "--stage", "gradients", "--stage=loss"
    launcher = "-m", TORCHRUN, *two_workers(tmp_path / "c")
    around = python(*record, *options, *launcher, "train.py", tmp_path / "d")
    assert around.returncode == 0, around.stderr
    assert "rank 1 recorded 5 tensors" in around.stderr
    assert not list(tmp_path.glob("trace.previous*"))
    tracediff.assert_close(tmp_path / "single", tmp_path / "trace", stages=["gradients", "loss"])


@pytest.mark.parametrize(
    ("words", "message"), [([], "there is no script at"), (["--no-python"], "with --no-python")]
)
def test_what_cannot_be_recorded_is_refused_before_any_worker_starts(tmp_path, words, message):
    assert message in run("record", "-o", tmp_path, "-m", TORCHRUN, *words, "missing.py", status=2)

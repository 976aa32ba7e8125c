"""`tracediff record --noise`, as a process, since it starts others."""

import subprocess
import sys
from pathlib import Path

import pytest

import tracediff
from tests.golden.commands import run

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, mlx.core as mx
from mlx import nn

mx.random.seed(int(sys.stdin.read()))
mx.eval(nn.Sequential(nn.Linear(16, 16), nn.GELU())(mx.random.normal((8, 16))))
print("ran")
with open("log.txt", "a") as log:
    log.write("once")
sys.exit(int(sys.argv[1]))
"""


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(SCRIPT)
    Path("logged.py").write_text("import tracediff; tracediff.log('x', 1.5)")


def record(*words):
    command = [sys.executable, "-m", "tracediff", "record", "--noise", "-o", "trace", *words]
    return subprocess.run(command, input="7", capture_output=True, text=True)


def test_the_program_seems_to_run_once_and_the_trace_holds_its_noise():
    done = record("model.py", "0")
    assert (done.returncode, done.stdout, Path("log.txt").read_text()) == (0, "ran\n", "once")
    assert {path.name for path in Path().iterdir()} == {"model.py", "logged.py", "log.txt", "trace"}
    outputs = [entry for entry in tracediff.open("trace") if entry.name.endswith("output")]
    assert outputs and all(entry.noise and entry.fine_noise for entry in outputs)
    run("verify", "trace")
    assert "--force" in record("model.py", "0").stderr


def test_a_program_that_fails_is_not_run_again():
    done = record("model.py", "3")
    assert done.returncode == 3
    assert "measuring" not in done.stderr


def test_the_trace_is_kept_if_its_noise_cannot_be_measured():
    done = record("logged.py")
    assert done.returncode == 2
    assert "trace is whole, but holds no noise" in done.stderr
    assert tracediff.open("trace").complete

"""`check` and `replay` leave the files as the plain runs left them, and leave each other alone."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tracediff
from tests.cli.test_check import LOGGED, check
from tests.runs.files import files_in

pytestmark = pytest.mark.slow

SAVING = """
import multiprocessing, os, sys
import mlx.core as mx, numpy as np, safetensors.torch, torch
from torch import nn

multiprocessing.set_start_method("spawn")
name, dtype = sys.argv[1], getattr(torch, sys.argv[2])
torch.manual_seed(int(input()))
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).to(dtype)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loss = model(torch.randn(16, 32).to(dtype)).square().mean()
loss.backward()
optimizer.step()
os.mkdir(name)
torch.save(model.state_dict(), f"{name}/model.pt")
safetensors.torch.save_file(model.state_dict(), f"{name}.safetensors")
mx.save(f"{name}.npy", mx.array(model[0].weight.detach().float().numpy()))
with open("log", "a") as log:
    print(name, loss.item(), file=log)
assert torch.equal(torch.load(f"{name}/model.pt")["0.weight"], model[0].weight)
"""
IN_JAX = """
import os, sys, jax, jax.numpy as jnp, orbax.checkpoint as ocp
from flax import linen

model, x = linen.Dense(4, dtype=sys.argv[1]), jnp.ones((2, 8))
forward = jax.jit(lambda x: model.apply(variables, x))
variables = model.init(jax.random.key(0), x)
with ocp.StandardCheckpointer() as saver:
    saver.save(os.path.abspath("checkpoint"), {"y": forward(x)}, force=True)
with open("exported", "w") as file:
    file.write(jax.export.export(forward)(x).mlir_module())
"""
MLX = """
import os, sys, mlx.core as mx
from mlx import nn

model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
mx.random.seed(0)
if "load" in sys.argv and os.path.exists("weights.npz"):
    mx.eval(model.load_weights("weights.npz").parameters())
if "change" in sys.argv:
    model.apply(lambda weight: 2 * weight)
if "save" in sys.argv:
    model.save_weights("weights.npz")
model.set_dtype(dtype := mx.float32 if "wide" in sys.argv else mx.bfloat16)
if model(mx.random.normal((16, 32)).astype(dtype)).size and "once" in sys.argv:
    assert model.layers[0].weight.dtype == mx.bfloat16
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    scripts = {"saving.py": SAVING, "in_jax.py": IN_JAX, "in_mlx.py": MLX, "logged.py": LOGGED}
    for name, source in scripts.items():
        Path(name).write_text(source)
    return work


def started(*words, **options):
    command = [sys.executable, "-m", "tracediff", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def test_a_port_that_trains_and_saves(folder, tmp_path):
    plain = shutil.copytree(folder, tmp_path / "plain")
    sides = "saving.py reference float32", "saving.py port bfloat16"
    for side in sides:
        subprocess.run([sys.executable, *side.split()], cwd=plain, input=b"7\n", check=True)
    done = check(*sides, status=0, input="7\n")
    assert "replay    PASS" in done.stdout
    assert done.stderr.index("network call") < done.stderr.index("in traces/check/replay")
    assert files_in(folder) == files_in(plain)


def test_a_replay_of_a_program_that_saves_with_orbax_and_exports(folder):
    assert started("record", "-o", "traces/a", "in_jax.py", "float32").communicate()
    before = files_in(folder)
    replay = started("replay", "traces/a", "--upcast", "-o", "traces/b", "in_jax.py", "float32")
    replay.communicate()
    assert replay.returncode == 0
    assert tracediff.compare("traces/a", "traces/b").passed
    assert Path("exported") in before and files_in(folder) == before
    assert {path.name for path in Path("traces").iterdir()} == {"a", "b"}


def test_the_candidate_is_replayed_on_what_the_references_replay_saved():
    done = check("in_mlx.py save", "in_mlx.py load", status=0)
    assert "replay    PASS" in done.stdout


def test_a_replay_that_fails_is_in_the_report():
    done = check("in_mlx.py save", "in_mlx.py load once", "--json", "-", status=0, may_raise=True)
    replay = json.loads(done.stdout)["experiments"][1]
    assert replay["verdict"] is None
    assert "the candidate did not run in the replay" in replay["summary"]


def test_a_program_that_resumes_from_a_file_that_it_changed_is_no_fault():
    subprocess.run([sys.executable, "in_mlx.py", "save"], check=True)
    done = check("in_mlx.py load change wide", "in_mlx.py load change save", status=0)
    assert "began with other weights" in done.stdout


WAITING = """
import pathlib, sys, time, tracediff
tracediff.log("x", float(sys.argv[1]))
if sys.argv[2:]:
    pathlib.Path("waiting").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
"""


def test_two_checks_in_one_folder_each_compare_their_own_traces():
    Path("waiting.py").write_text(WAITING)
    slow = started("check", "waiting.py 1", "waiting.py 2 wait", "--json", "-")
    while slow.poll() is None and not Path("waiting").exists():
        time.sleep(0.01)
    check("logged.py 2", "logged.py 2", status=0)
    Path("go").touch()
    report = json.loads(slow.communicate()[0])
    assert (report["verdict"], report["reference"]) == ("fail", "traces/check/reference")
    assert tracediff.open("traces/check/reference").entries[0].read() == 1
    assert {path.name for path in Path("traces/check").iterdir()} == {"reference", "candidate"}


def test_checks_of_a_program_that_fails_pile_nothing_up():
    for _ in range(2):
        check("logged.py 1", "STATUS=1 logged.py 1", status=2)
    assert {path.name for path in Path("traces/check").iterdir()} == {"reference", "candidate"}


STOPPED = """
import os, pathlib, signal, sys, time

def save(*_):
    time.sleep(1)
    pathlib.Path("saved").touch()
    sys.exit(1)

signal.signal(int(sys.argv[1]), save)
os.kill(os.getppid(), signal.SIGTERM) if sys.argv[1] == "15" else os.killpg(0, signal.SIGINT)
time.sleep(60)
"""


@pytest.mark.parametrize("number", [2, 15], ids=["Ctrl-C", "SIGTERM"])
def test_a_stopped_check_lets_the_program_save_its_work(number):
    Path("stopped.py").write_text(STOPPED)
    # A job in the background is started with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    check("logged.py 1", f"stopped.py {number}", status=128 + number, start_new_session=True)
    signal.signal(signal.SIGINT, before)
    assert Path("saved").exists()
    assert not list(Path("traces/check").iterdir())

"""`tracediff check`, as a process, since it starts others that share its streams."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tracediff
from tests.golden.commands import run
from tracediff.cli.check import _model_words

pytestmark = pytest.mark.slow

LOGGED = """
import os, sys, tracediff
print("said by the script")
tracediff.log("x", float(sys.argv[1]) + float(os.environ.get("SHIFT", 0)))
sys.exit(int(os.environ.get("STATUS", 0)))
"""
MODEL = """
import sys, torch, tracediff
from torch import nn

dtype, variant, *more = sys.argv[1:]
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(variant), nn.Linear(64, 32))
x = 2 * torch.randn(16, 32)
with torch.no_grad():
    model.to(getattr(torch, dtype))(x.to(getattr(torch, dtype)))
    if more:
        nn.Bilinear(32, 32, 4)(x, x)
"""


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logged.py").write_text(LOGGED)
    Path("model.py").write_text(MODEL)


def check(*words, status, may_raise=False, **options):
    command = [sys.executable, "-m", "tracediff", "check", *words]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert may_raise or "Traceback" not in done.stderr
    return done


def test_it_has_the_verdict_the_options_and_the_status_of_compare():
    done = check("logged.py 1", "python -u logged.py 1", "--json", "-", status=0)
    assert json.loads(done.stdout)["verdict"] == "pass"
    assert "said by the script" in done.stderr
    assert "the traces are in traces/check" in done.stderr
    assert check("logged.py 1", "SHIFT=0.5 logged.py 1", status=1).stdout.startswith("FAIL")
    assert not tracediff.compare("traces/check/reference", "traces/check/candidate")
    check("logged.py 1", "python3 -m logged 1.5", "--tol", "all:atol=1", status=0)
    check("-m logged 1", "env SHIFT=1 python logged.py 0", status=0)


def test_a_program_that_fails_is_not_said_to_differ():
    done = check("logged.py 1", "STATUS=1 logged.py 1", status=2)
    assert "the candidate ended with status 1, so nothing was compared" in done.stderr
    assert not done.stdout


def test_traces_in_a_folder_of_the_users_are_replaced_only_with_force():
    check("logged.py 1", "logged.py 1", "-o", "mine", status=0)
    assert "Add --force" in check("logged.py 2", "logged.py 2", "-o", "mine", status=2).stderr
    assert tracediff.open("mine/reference").entries[0].read() == 1
    check("logged.py 2", "logged.py 2", "-o", "mine", "--force", status=0)
    assert "Use `tracediff compare`" in run("check", "mine/reference", "mine/candidate", status=2)


@pytest.mark.parametrize("reference", ["float32", "bfloat16"])
def test_a_fault_that_half_precision_hides_is_found_by_the_replay(reference):
    done = check(f"model.py {reference} none", "model.py bfloat16 tanh", status=1)
    assert "PASS so far" in done.stderr
    assert "first divergence in 1 " in done.stdout
    assert "model.py:" in done.stdout
    traces = "traces/check/reference", "traces/check/replay"
    assert tracediff.compare(*traces, stages=["logits"]).verdict == "inconclusive"


IN_TF32 = """
import runpy, pytest
from tests.devices.emulation import torch_in_tf32

with torch_in_tf32(pytest.MonkeyPatch()):
    runpy.run_path("model.py")
"""


@pytest.mark.parametrize(("variant", "status"), [("none", 0), ("tanh", 1)])
def test_a_fault_that_tf32_hides_is_found_by_the_replay(monkeypatch, variant, status):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    Path("tf32.py").write_text(IN_TF32)
    done = check("model.py float32 none", f"tf32.py float32 {variant}", status=status)
    assert "PASS so far" in done.stderr
    assert not any(call.products for call in tracediff.open("traces/check/replay").calls.values())


QUANTISED = """
import sys, mlx.core as mx
from mlx import nn

mx.random.seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.GELU(sys.argv[1]), nn.Linear(64, 64))
x = 2 * mx.random.normal((16, 64))
if "4" in sys.argv:
    nn.quantize(model, bits=4)
mx.eval(model(x))
"""


def test_a_fault_that_quantisation_hides_is_found_by_the_replay():
    Path("quantised.py").write_text(QUANTISED)
    done = check("quantised.py none", "quantised.py precise 4", status=1)
    assert "PASS so far" in done.stderr
    assert "first divergence in layers.1 " in done.stdout
    report = check("quantised.py none", "quantised.py none 4", status=0).stdout
    assert "replay    PASS" in report
    assert "is off by" in report
    assert "tracediff replay" not in report


def test_a_replay_isolates_only_what_is_then_judged():
    done = check("model.py float32 none", "model.py bfloat16 none", "--stage", "logits", status=0)
    assert "replaying" in done.stderr
    assert not any(e.fed for e in tracediff.open("traces/check/replay") if e.stage == "activations")


def test_a_correct_port_passes_the_replay_and_a_later_check_clears_it_away():
    done = check("model.py float32 none", "model.py bfloat16 none", status=0)
    assert "first     PASS: with the candidate in bfloat16" in done.stdout
    assert "replay    PASS: in float32, it agrees to 1.5e-05" in done.stdout
    check("logged.py 1", "logged.py 1", status=0)
    assert {path.name for path in Path("traces/check").iterdir()} == {"reference", "candidate"}


def test_a_replay_does_not_settle_a_doubt_that_is_not_about_rounding():
    done = check("model.py float32 none more", "model.py bfloat16 none", status=2)
    assert done.stdout.startswith("INCONCLUSIVE")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["logged.py"], "give two programs"),
        (["logged.py", "1", "logged.py", "1"], "each in quotes"),
        (["logged.py", "missing.py"], "there is no script at missing.py"),
        (["logged.py", "logged.py 'open"], "no closing quotation"),
        (["logged.py > log", "logged.py"], "the reference holds the shell's '>'"),
        (["logged.py", "A=1"], "names no program"),
        (["logged.py", "other/bin/python logged.py"], "no other/bin/python to run"),
        (["logged.py", "logged.py", "--tol", "all:atoll=1"], "atoll"),
        (["logged.py", "logged.py", "--steps", "x"], "cannot read 'x'"),
        (["logged.py", "logged.py", "--html", "model.py"], "never replaced"),
        (["logged.py", "logged.py", "--backend", "mlx"], "but not both"),
        (["--model", "m", "--backend", "torch"], "give --backend twice"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(words, message):
    assert message in " ".join(run("check", *words, status=2).split())
    assert not Path("traces").exists()


def test_a_models_options_are_for_both_sides_or_for_each():
    given = {"model": ("m",), "backend": ("torch", "mlx"), "dtype": (), "device": ()}
    unset = dict.fromkeys(["generate", "layers", "padded", "length"])
    assert list(_model_words(given | unset | {"prompt": "Hi"})) == [
        ["--model=m", "--backend=torch", "--prompt=Hi"],
        ["--model=m", "--backend=mlx", "--prompt=Hi"],
    ]


def test_a_pretrained_model_on_two_backends():
    backends = "--backend", "torch", "--backend", "mlx"
    done = check("--model", "distilbert/distilgpt2", *backends, "--prompt", "Once upon", status=0)
    assert done.stdout.startswith("PASS")

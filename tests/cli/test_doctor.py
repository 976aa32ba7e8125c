import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tracediff import doctor
from tracediff.capture.checkup import DeviceCheck, tiny_model_in_numpy
from tracediff.capture.recorder import Recorder

pytestmark = pytest.mark.slow

NKI_DOUBLE = Path(__file__).parents[1] / "recorders" / "nki_recorder" / "double"


def test_every_framework_agrees_on_the_cpu():
    environment = os.environ.copy()
    if not find_spec("nki"):
        folders = [str(NKI_DOUBLE), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = [sys.executable, "-m", "tracediff", "doctor"]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    rows = {" ".join(line.split()[:3]) for line in printed.stdout.splitlines()}
    assert rows >= {"torch cpu pass", "mlx cpu pass", "jax cpu:0 pass", "nki simulator pass"}
    assert "engine" in printed.stdout
    assert printed.stdout.count("caught in") == 9 and printed.stdout.count("% in gradients") == 9


def bad_devices():
    yield DeviceCheck("silent", lambda: None)
    yield DeviceCheck("raising", lambda: 1 / 0)
    yield DeviceCheck("sound", tiny_model_in_numpy)
    yield DeviceCheck("blind", tiny_model_in_numpy, fault="a fault that changes nothing")


def crashing():
    os._exit(1)


@pytest.mark.parametrize(
    ("checks", "verdicts", "text"),
    [
        (f"{__name__}:bad_devices", ["fail", "fail", "pass", "fail"], "ZeroDivisionError"),
        (f"{__name__}:crashing", ["fail"], "the framework crashed"),
        ("not_installed:checks", [None], "no not_installed: get it"),
        (None, [None], "has no check"),
    ],
)
def test_what_goes_wrong_is_a_row(monkeypatch, checks, verdicts, text):
    recorder = Recorder(hooks={}, checks=checks, how_to_install="get it")
    monkeypatch.setattr(doctor, "installed_recorders", lambda: {"toy": recorder})
    outcomes = list(doctor.outcomes())
    assert [outcome.verdict for outcome in outcomes] == verdicts
    assert any(text in outcome.text for outcome in outcomes)

"""The recipe of docs/recorders.md, followed to the letter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tracediff
from tracediff.capture import lifecycle
from tracediff.recorder import Recorder

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PROJECT = HERE.parents[1]


def test_a_recorder_from_another_package_passes_the_conformance_suite(tmp_path):
    installed = tmp_path / "toynet_recorder-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: toynet-recorder\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(
        "[tracediff.recorders]\ntoynet = toynet_recorder:RECORDER\n"
    )
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, (tmp_path, HERE / "third_party"))),
        "CONFORMANCE_LIBRARIES": "toynet_testing:Toy",
    }
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "runs"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, HERE / "conformance" / "test_calls.py"],
        cwd=PROJECT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_the_manual_shows_the_code_that_is_tested():
    manual = (PROJECT / "docs" / "recorders.md").read_text()
    for path in (HERE / "third_party").glob("toynet_*.py"):
        assert path.read_text() in manual


def test_a_framework_that_its_recorder_does_not_fit_stops_nothing(tmp_path, monkeypatch, capsys):
    hooks = {"os": "os:no_such_hook", "sys": "sys:exit"}
    monkeypatch.setattr(lifecycle, "installed_recorders", lambda: {"old": Recorder(hooks=hooks)})
    with tracediff.record(tmp_path):
        tracediff.log("x", 1.0)
    assert tracediff.open(tmp_path).notes == ["this version of os cannot be recorded"]
    assert "no_such_hook" in capsys.readouterr().err


def test_a_framework_that_lacks_a_private_name_leaves_an_incomplete_trace(tmp_path, monkeypatch):
    monkeypatch.delattr(torch.nn.Module, "_replicate_for_data_parallel")
    refusal = pytest.raises(tracediff.TracediffError, match="version of torch cannot be recorded")
    with refusal, tracediff.record(tmp_path):
        result = torch.nn.Identity()(torch.ones(1))
    assert result == 1 and not tracediff.open(tmp_path).complete

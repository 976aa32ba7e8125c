import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.report.dumps import VALUES, compare, dump
from tests.toys import logged

FORMATS = ("json", "markdown", "junit", "html")


@pytest.fixture
def traces(tmp_path):
    return dump(tmp_path, "a", y=VALUES), logged(tmp_path / "b", y=2 * VALUES)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("broken", FORMATS)
def test_one_file_that_cannot_be_written_costs_no_other(traces, tmp_path, broken):
    paths = {name: tmp_path / name for name in FORMATS} | {broken: Path(traces[0] + "x", "r")}
    paths[broken].parent.touch()
    result = compare(*traces, *(f"--{name}={path}" for name, path in paths.items()))
    assert (result.exit_code, result.stdout[:4]) == (2, "FAIL")
    assert f"cannot write {paths.pop(broken)}" in result.stderr
    assert all("fail" in path.read_text().lower() for path in paths.values())


def test_a_closed_pipe_costs_no_file(traces, tmp_path):
    options = ["--json", "-", "--html", tmp_path / "r.html"]
    command = [sys.executable, "-m", "tracediff", "compare", *traces, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.close()
    assert (tmp_path / "r.html").read_text().rstrip().endswith("</html>")


@pytest.mark.parametrize("target", ["a.npz", "b", "b/zarr.json", "b/new.html", "link", "c.npz"])
def test_no_report_is_written_over_a_trace(traces, tmp_path, target):
    (tmp_path / "link").symlink_to(traces[1] / "zarr.json")
    dump(tmp_path, "c", y=VALUES)
    before = contents(tmp_path)
    result = compare(*traces, "--html", tmp_path / target)
    assert (result.exit_code, "would write over the trace" in result.stderr) == (2, True)
    assert contents(tmp_path) == before


def test_a_report_may_lie_beside_loose_dumps(tmp_path):
    np.save(tmp_path / "y.npy", VALUES)
    for _ in range(2):
        assert compare(tmp_path, tmp_path, "--markdown", tmp_path / "r.md").exit_code == 0


@pytest.mark.parametrize("target", ["-", "report"])
def test_two_formats_cannot_share_a_file(traces, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    result = compare(*traces, "--json", target, "--html", target)
    assert (result.exit_code, "would both write" in result.stderr) == (2, True)

"""A rerun changes no file, in each kind of sandbox that this system allows."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import dedent

import pytest

import tracediff
from tests.golden.commands import run
from tests.runs.files import files_in
from tracediff.errors import TracediffError
from tracediff.runs import overlay, runner, working_copy
from tracediff.runs.command import Command
from tracediff.runs.runner import Program, Runner
from tracediff.scratch import scratch_folder

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("work/data", "elsewhere", "temporary"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("work/log", "work/old", "work/data/x", "elsewhere/y"):
        (tmp_path / name).write_text("plain")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr(tempfile, "tempdir", None)


@pytest.fixture(params=[overlay.enter, working_copy.enter], ids=["overlay", "working copy"])
def way(request, monkeypatch):
    if request.param not in runner.WAYS or not runner.is_allowed(request.param):
        pytest.skip("this system does not allow it")
    monkeypatch.setattr(runner, "WAYS", [request.param])
    return request.param


class Script(Command):
    """Runs without being recorded, which is quicker."""

    def under(self, *_):
        return [sys.executable, "-c", f"import os, sys\nfrom pathlib import Path\n{self.words[0]}"]


def program(source):
    return Program(Script([dedent(source)]))


def rerun(source, *, sandboxes=True):
    with Runner.beside(Path.cwd(), sandboxes=sandboxes) as runs:
        return runs.rerun(program(source), stdout=None)


def test_it_reads_back_its_own_writes_and_leaves_none(way, tmp_path, capfd):
    before = files_in(tmp_path)
    status = rerun(
        """
        import shutil, sqlite3, subprocess, tempfile
        with open("log", "a") as log:
            log.write(" again")
        os.remove("old")
        os.makedirs("out/1")
        Path("out/1/draft").write_text("new")
        os.replace("out/1/draft", "data/x")
        os.symlink("out/1", "latest")
        sqlite3.connect("runs.db").execute("create table runs (loss)")
        subprocess.run("cp log copy; echo child > ../beside", shell=True, check=True)
        Path(tempfile.gettempdir(), "left").touch()
        texts = (Path(x).read_text() for x in ("copy", "data/x", "../elsewhere/y"))
        print(sorted(os.listdir()), *texts)
        shutil.rmtree("data")
        """
    )
    out, err = capfd.readouterr()
    assert status == 0, err
    assert "['copy', 'data', 'latest', 'log', 'out', 'runs.db', 'tracediff-" in out
    assert out.endswith("plain again new plain\n")
    assert "such as a network call, happens again" in err
    assert files_in(tmp_path) == before


def test_a_write_outside_the_working_folder_is_held_back_or_refused(way, tmp_path):
    status = rerun(f"Path({str(tmp_path / 'elsewhere/y')!r}).write_text('rerun')")
    assert (status == 0) == (way is overlay.enter)
    assert (tmp_path / "elsewhere/y").read_text() == "plain"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
def test_shared_memory_works_and_an_overlay_holds_back_files_in_it(way):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        writing = f"Path({file.name!r}).write_text('rerun')" if way is overlay.enter else ""
        pool = "from multiprocessing import Pool\nwith Pool(1) as pool: pool.map(abs, [1])"
        assert rerun(f"{writing}\n{pool}") == 0
        assert file.read() == b""


def test_a_file_that_was_not_copied_cannot_be_written_through_its_link(way):
    Path(".hidden").mkdir()
    Path(".hidden/z").write_text("plain")
    rerun("Path('.hidden/z').write_text('rerun')")
    assert Path(".hidden/z").read_text() == "plain"


def test_it_does_not_resume_from_what_its_plain_run_made(way):
    training = program("os.mkdir('checkpoints'); open('data/last', 'x')")
    with Runner.beside(Path.cwd(), sandboxes=True) as runs:
        assert runs.run(training) == 0
        (runs.traces / "reference").touch()
        assert [runs.rerun(training, stdout=None) for _ in range(2)] == [0, 0]
        assert (runs.traces / "reference").exists()
    assert Path("checkpoints").is_dir() and Path("data/last").exists()


def test_a_later_rerun_finds_what_a_kept_one_wrote(way):
    reader = program("assert Path('data/x').read_text() == 'rerun'; os.remove('data/x')")
    with Runner.beside(Path.cwd(), sandboxes=True) as runs:
        writer = program("Path('data/x').write_text('rerun'); os.remove('old')")
        runs.rerun(writer, stdout=None, is_kept=True)
        assert [runs.rerun(reader, stdout=None) for _ in range(2)] == [0, 0]
    assert Path("data/x").read_text() == "plain"


KILLED = """
from pathlib import Path
from tests.runs.test_reruns import overlay, rerun, runner, working_copy
runner.WAYS = [{way}.enter]
rerun("Path('log').write_text('rerun'); os.system('echo written'); import time\\n"
      "time.sleep(60); print('survived')")
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_changes_nothing_and_leaves_no_litter_for_long(way, tmp_path, monkeypatch, number):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    before, source = files_in(tmp_path), KILLED.format(way=way.__module__.rpartition(".")[2])
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", source], **options) as process:
        assert process.stdout.readline() == b"written\n"
        (os.killpg if number == signal.SIGKILL else os.kill)(process.pid, number)
        assert process.stdout.read() == b""
    assert Path("log").read_text() == "plain"
    if number == signal.SIGKILL:
        assert files_in(tmp_path) != before
        rerun("pass")
    assert files_in(tmp_path) == before


def test_with_no_sandbox_to_be_had_it_runs_only_when_told_to(monkeypatch):
    monkeypatch.setattr(runner, "WAYS", [])
    with pytest.raises(TracediffError, match="Add --no-sandbox"):
        rerun("os.remove('old')")
    assert Path("old").exists()
    assert rerun("os.remove('old')", sandboxes=False) == 0
    assert not Path("old").exists()


def test_only_an_abandoned_scratch_folder_is_removed(tmp_path):
    (own := tmp_path / "tracediff-results").mkdir()
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path) as second:
        assert first.exists() and second.exists() and own.exists()
    assert not first.exists()


SCRIPT = """
import pathlib, sys, mlx.core as mx, mlx.nn
mx.random.seed(0)
mlx.nn.Linear(4, 4)(mx.ones((1, 4)))
pathlib.Path(__file__).with_name("log").write_text(sys.argv[1])
pathlib.Path(sys.argv[1].removeprefix("--out=")).write_text("written")
"""


def test_full_paths_into_the_working_folder_and_the_traces_own_paths(way):
    (script := Path("port.py").absolute()).write_text(SCRIPT)
    run("record", "-o", "traces/a", script, "first")
    before = files_in(Path.cwd())
    run("replay", "traces/a", "-o", "traces/b", script, f"--out={Path('old').absolute()}")
    assert files_in(Path.cwd()) == before
    trace = tracediff.open("traces/b")
    assert {line.file for line in trace.lines.values()} == {str(script)}
    assert trace.calls[0].source == f"{script}:4"

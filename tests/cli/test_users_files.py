"""tracediff removes and replaces only files that it wrote itself."""

import errno
import signal
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr

import tracediff
from tests.golden.commands import archived, run
from tests.toys import logged
from tracediff.drafts import drafted
from tracediff.errors import TracediffError
from tracediff.report.formats import FORMATS

pytestmark = pytest.mark.slow


@pytest.fixture
def trace(tmp_path):
    return logged(tmp_path / "t", y=np.ones(3))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def keep_things_in(trace):
    """Returns what was added."""
    before = files_in(trace)
    array = next(trace.glob("0-*"))
    for name in ("notes.txt", "index/notes.txt", f"{array.name}/plot.png", "1-202612-run/w.ckpt"):
        (trace / name).parent.mkdir(exist_ok=True)
        (trace / name).write_text("hours of work")
    zarr.create_array(
        trace / "7-000001",
        data=np.ones(2),
        chunk_key_encoding={"name": "default", "separator": "."},
    )
    archived(logged(trace / "inner", z=np.ones(1)), trace / "golden.zip")
    return dict(files_in(trace).items() - before.items())


def test_what_the_program_wrote_stays_when_nothing_was_recorded(tmp_path):
    with (
        pytest.raises(TracediffError, match="nothing was recorded"),
        tracediff.record(tmp_path / "o"),
    ):
        (tmp_path / "o" / "model.ckpt").write_text("hours of work")
    assert list(files_in(tmp_path)) == [tmp_path / "o" / "model.ckpt"]


def test_an_empty_folder_of_the_user_s_stays_too(tmp_path):
    with pytest.raises(TracediffError, match="nothing was recorded"), tracediff.record(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("logs", "raises", "value"), [(1, 0, 2), (1, 1, 2), (0, 1, 1), (0, 0, 1)])
def test_force_replaces_the_trace_and_nothing_else_in_its_folder(trace, logs, raises, value):
    kept = keep_things_in(trace)
    with suppress(KeyError, TracediffError), tracediff.record(trace, force=True):
        assert kept.items() <= files_in(trace).items()  # The program may need them.
        if logs:
            tracediff.log("y", np.full(3, 2.0))
        if raises:
            raise KeyError
    assert kept.items() <= files_in(trace).items()
    assert [entry.read()[0] for entry in tracediff.open(trace)] == [value]
    assert trace.with_name("t.previous").exists() == bool(logs and raises)


def test_a_trace_that_cannot_all_be_set_aside_stays_whole(trace, monkeypatch):
    before, rename = files_in(trace.parent), Path.rename

    def failing(source, target):
        if source == trace / "zarr.json":
            raise OSError(errno.EACCES, "Permission denied")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    with (
        pytest.raises(TracediffError, match="Permission denied"),
        tracediff.record(trace, force=True),
    ):
        pass
    assert files_in(trace.parent) == before


@pytest.mark.parametrize(
    "text", ["print('mine')\n", '{"schema": 1}', "<!doctype html>", "### Notes"]
)
@pytest.mark.parametrize("option", [*(f"--{name}" for name in FORMATS), "--force -o"])
def test_no_report_or_map_replaces_a_file_of_the_user_s(trace, tmp_path, option, text):
    (mine := tmp_path / "mine").write_text(text)
    command = "align" if option.endswith("-o") else "compare"
    assert "never replaced" in run(command, trace, trace, *option.split(), mine, status=2)
    assert mine.read_text() == text


@pytest.mark.parametrize("candidates", [1, 2])
@pytest.mark.parametrize("name", FORMATS)
def test_a_report_replaces_an_earlier_one(trace, tmp_path, name, candidates):
    other, report = logged(tmp_path / "other", y=np.zeros(3)), tmp_path / "report"
    run("compare", trace, *[trace] * candidates, f"--{name}", report)
    earlier = report.read_text()
    report.chmod(0o600)
    run("compare", trace, other, f"--{name}", report, status=1)
    assert (report.read_text() != earlier, report.stat().st_mode & 0o777) == (True, 0o600)


def test_a_report_may_go_to_a_device(trace):
    run("compare", trace, trace, "--json", "/dev/null")
    assert Path("/dev/null").is_char_device()


def test_a_report_that_fails_half_way_leaves_the_old_one(trace, tmp_path):
    run("compare", trace, trace, "--html", tmp_path / "r.html")
    before = files_in(tmp_path)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    program = f"{limit}; from tracediff.cli import main; main()"
    command = [sys.executable, "-Bc", program, "compare", trace, trace, "--html", "r.html"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 2
    assert files_in(tmp_path) == before


def test_the_next_write_removes_a_killed_one_s_draft_but_no_live_one_s(trace, tmp_path):
    program = (
        "import os, tracediff.golden.archive as a;"
        "a.verify = lambda *_, **__: os.kill(os.getpid(), 9);"
        "a.write_archive('t', 'killed.zip')"
    )
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    assert len(list(tmp_path.glob("[!.]*.partial"))) == 1
    (mine := tmp_path / "tracediff-mine.partial").touch()
    with drafted(tmp_path / "live") as live:
        archived(trace, tmp_path / "golden.zip")
        assert set(tmp_path.glob("*.partial")) == {live, mine}


def test_an_archive_replaces_no_zip_that_holds_anything_else(trace, tmp_path):
    with zarr.storage.ZipStore(tmp_path / "zarr.zip", mode="w") as store:
        zarr.create_group(store)
    with zipfile.ZipFile(archived(trace, tmp_path / "annotated.zip"), "a") as archive:
        archive.writestr("notes.txt", "hours of work")
    (tmp_path / "weights.bin").write_text("version https://git-lfs.github.com/spec/v1")
    before = files_in(tmp_path)
    for name in ("zarr.zip", "annotated.zip", "weights.bin"):
        assert "never replaced" in run("archive", trace, tmp_path / name, "--force", status=2)
    assert files_in(tmp_path) == before


def test_an_archive_that_was_cut_short_can_be_replaced(trace, tmp_path):
    golden = archived(trace, tmp_path / "golden.zip")
    golden.write_bytes(golden.read_bytes()[:500])
    run("verify", archived(trace, golden, "--force"))

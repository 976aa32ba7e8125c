import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import tracediff
from tests.trace.building import add, write_trace
from tracediff.errors import TracediffError
from tracediff.trace import arrays
from tracediff.trace.destination import claim
from tracediff.trace.journal import journal_path


@pytest.fixture
def old(tmp_path):
    return write_trace(tmp_path / "t", {"old": np.ones(1)})


def names(folder):
    return [entry.name for entry in tracediff.open(folder)]


def record(path, name, *, force=False):
    destination = claim(path, force=force)
    add(destination.writer, name, np.ones(2))
    return destination


@pytest.mark.parametrize("path", [".", "new/nested"])
def test_an_empty_or_missing_folder_is_free(tmp_path, path):
    record(tmp_path / path, "x").complete()
    assert names(tmp_path / path) == ["x"]


def test_a_trace_is_replaced_only_under_force(old):
    with pytest.raises(TracediffError, match=r"already a trace .* --force"):
        claim(old, force=False)
    assert names(old) == ["old"]


def test_the_old_trace_is_kept_until_the_new_one_is_complete(old):
    destination = record(old, "new", force=True)
    assert (names(old), names(destination.previous)) == (["new"], ["old"])
    destination.complete()
    assert tracediff.open(old).complete
    assert list(old.parent.iterdir()) == [old]


def test_abandoning_puts_the_old_trace_back(old):
    record(old, "new", force=True).abandon()
    assert (names(old), list(old.parent.iterdir())) == (["old"], [old])


def test_failing_twice_does_not_lose_the_last_good_trace(old):
    for name in ("first", "second"):
        record(old, name, force=True).writer.close("it crashed")
    kept = {folder.name: names(folder) for folder in old.parent.iterdir()}
    assert kept == {"t": ["second"], "t.previous": ["old"], "t.previous-2": ["first"]}


def test_the_old_trace_comes_back_if_the_new_one_cannot_begin(old, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(arrays, "group_files", full)
    with pytest.raises(TracediffError, match=r"cannot write a trace .* No space left"):
        claim(old, force=True)
    assert (names(old), list(old.parent.iterdir())) == (["old"], [old])


def test_a_trace_that_lost_its_index_can_be_recorded_again(old):
    shutil.rmtree(old / "index")
    record(old, "new", force=True).complete()
    assert names(old) == ["new"]


@pytest.mark.parametrize("inside", ["", "notes.txt", "zarr.json", "index/rank-0.jsonl"])
def test_what_is_not_a_trace_is_never_replaced(tmp_path, inside):
    file = tmp_path / "t" / inside
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text('{"mine": 1}\n')
    with pytest.raises(TracediffError, match="is not a trace, so it is never replaced"):
        claim(tmp_path / "t", force=True)
    assert file.read_text() == '{"mine": 1}\n'


@pytest.mark.parametrize("force", [False, True])
def test_a_running_recording_is_not_disturbed(tmp_path, force):
    running = record(tmp_path / "t", "before")
    with pytest.raises(TracediffError, match="another recording is writing"):
        claim(tmp_path / "t", force=force)
    add(running.writer, "after", np.zeros(1))
    running.complete()
    assert names(tmp_path / "t") == ["before", "after"]


def test_a_killed_recording_can_be_replaced(old):
    journal = journal_path(old, 0)
    journal.write_bytes(journal.read_bytes()[:-10])
    record(old, "new", force=True).complete()
    assert names(old) == ["new"]


def test_a_worker_that_outlives_a_recording_does_not_keep_it_locked(tmp_path):
    first = record(tmp_path / "t", "first")
    inherited = os.dup(first.writer._file.fileno())  # What a forked data loader holds.
    first.complete()
    record(tmp_path / "t", "second", force=True).complete()
    os.close(inherited)
    assert names(tmp_path / "t") == ["second"]


def test_the_program_may_change_its_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    destination = claim(Path("t"), force=False)
    monkeypatch.chdir(tmp_path.parent)
    add(destination.writer, "x", np.ones(1))
    destination.complete()
    assert names(tmp_path / "t") == ["x"]


def test_a_link_is_followed_and_stays_a_link(old):
    (link := old.with_name("latest")).symlink_to(old)
    record(link, "new", force=True).complete()
    assert (link.is_symlink(), names(old)) == (True, ["new"])


@pytest.mark.parametrize("path", ["file/t", "loop", "x" * 300])
def test_an_impossible_path_is_a_plain_error(tmp_path, path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(TracediffError, match="Choose another path"):
        claim(tmp_path / path, force=True)

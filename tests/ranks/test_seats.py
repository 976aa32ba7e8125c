"""Several ranks claim one folder, with nothing to go by but what is in it."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracediff
from tests.trace.building import add, write_trace
from tracediff.trace.destination import claim
from tracediff.trace.rank_info import RankInfo


def begin(path, rank, run="a", *, ranks=2, force=False):
    destination = claim(path, force=force, rank_info=RankInfo(rank, ranks, run))
    add(destination.writer, run, np.full(2, rank))
    return destination


def names(path):
    return [entry.name for entry in tracediff.open(path)]


@pytest.mark.parametrize("run", ["old", "new"])
def test_ranks_that_all_force_at_once_replace_the_trace_once(tmp_path, run):
    path = tmp_path / "trace"
    for rank in range(8):
        begin(path, rank, "old", ranks=8).complete()
    with ThreadPoolExecutor(8) as pool:
        *others, last = pool.map(lambda n: begin(path, n, run, ranks=8, force=True), range(8))
    for destination in others:
        destination.complete()
    assert names(tmp_path / "trace.previous") == ["old"] * 8
    last.complete()
    assert list(tmp_path.iterdir()) == [path]
    assert names(path) == [run] * 8 and tracediff.open(path).complete


def test_a_rank_never_joins_another_run(tmp_path):
    first = begin(tmp_path, 0)
    with pytest.raises(tracediff.TracediffError, match="another recording is writing"):
        begin(tmp_path, 1, "b", force=True)
    first.complete()
    with pytest.raises(tracediff.TracediffError, match="already a trace"):
        begin(tmp_path, 1, "b")


def test_parts_of_two_runs_copied_together_are_refused(tmp_path):
    begin(tmp_path / "a", 0, "a").complete()
    begin(tmp_path / "b", 1, "b").complete()
    shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)
    with pytest.raises(tracediff.TracediffError, match="different runs"):
        tracediff.open(tmp_path / "a")


def test_the_old_trace_is_kept_if_a_rank_fails_and_put_back_if_all_give_up(tmp_path):
    path = write_trace(tmp_path / "trace", {"old": np.ones(2)})
    for destination in [claim(path, force=True, rank_info=RankInfo(rank, 2)) for rank in range(2)]:
        destination.abandon()
    assert names(path) == ["old"]
    first, second = (begin(path, rank, force=True) for rank in range(2))
    first.writer.close("the program raised ValueError")
    second.complete()
    assert names(tmp_path / "trace.previous") == ["old"]
    assert tracediff.open(path).ending == "on rank 0, the program raised ValueError"


def as_rank(monkeypatch, rank, path, **tensors):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with tracediff.record(path):
        for name, tensor in tensors.items():
            tracediff.log(name, tensor)


def test_one_rank_may_record_nothing_but_not_all(tmp_path, monkeypatch):
    as_rank(monkeypatch, 0, tmp_path / "one", x=np.ones(2))
    as_rank(monkeypatch, 1, tmp_path / "one")
    assert tracediff.open(tmp_path / "one").complete
    as_rank(monkeypatch, 0, tmp_path / "none")
    with pytest.raises(tracediff.TracediffError, match="nothing was recorded"):
        as_rank(monkeypatch, 1, tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_an_impossible_rank_is_refused(tmp_path, monkeypatch):
    with pytest.raises(tracediff.TracediffError, match="RANK is 2, but WORLD_SIZE is 2"):
        as_rank(monkeypatch, 2, tmp_path)

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

import tracediff
from tests.measure.building import ROOT
from tests.report.dumps import compare
from tests.trace.building import flip_bit, write_trace
from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.measure import cluster, engine
from tracediff.measure.cluster import on_cluster
from tracediff.measure.engine import measure
from tracediff.measure.verification import verify
from tracediff.measure.view import View

pytestmark = pytest.mark.slow


@contextmanager
def node(folder, *scheduler):
    command = [sys.executable, "-m", "tests.measure.cluster_node", *scheduler]
    environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder)}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as process:
        try:
            address = process.stdout.readline().decode().strip()
            assert address.startswith("tcp://127.0.0.1:")
            yield address
        finally:
            process.kill()


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """With three workers, of which one test kills one."""
    folder = tmp_path_factory.mktemp("dask")
    with node(folder) as address, ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(node(folder, address))
        yield address


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("traces"), np.random.default_rng(0)
    ours = {f"x{n}": random.normal(size=(40, 64)).astype(np.float32) for n in range(12)}
    ours["large"] = random.normal(size=(300, 256)).astype(np.float32)
    theirs = {name: values * np.float32(1 + 2e-7) for name, values in ours.items()}
    theirs["x3"][5] *= 2
    theirs["x4"] = theirs["x4"].astype(ml_dtypes.bfloat16)
    theirs["x5"][1, 1] = np.nan
    ours["x6"][:, 50:], theirs["x6"][:, 50:] = -1e9, -np.inf
    np.savez(folder / "a.npz", **ours)
    return write_trace(folder / "a", ours), write_trace(folder / "b", theirs)


@dataclass(frozen=True)
class Watched:
    """Data that notes each process that reads it, and can kill the first worker to do so."""

    data: object
    folder: Path
    coordinator: int
    kills: bool = False

    def bits(self):
        (self.folder / str(os.getpid())).touch()
        if self.kills and os.getpid() != self.coordinator and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return self.data.bits()

    def verify(self):
        (self.folder / str(os.getpid())).touch()
        self.data.verify()


def watched(path, folder, fatal=""):
    trace = tracediff.open(path)
    entries = [e.replace(data=Watched(e.data, folder, os.getpid(), e.name == fatal)) for e in trace]
    return replace(trace, entries=entries)


@pytest.mark.parametrize("fatal", ["", "x8"])
def test_the_report_equals_the_local_one(scheduler, traces, tmp_path, fatal):
    with patch.object(engine, "BLOCK", 32):
        local = tracediff.compare(*traces).to_dict()
        with on_cluster(scheduler):
            report = tracediff.compare(watched(traces[0], tmp_path, fatal), traces[1]).to_dict()
    assert report == local
    assert [t["reference"] for t in report["tensors"] if t["status"] != "pass"] == ["x3", "x5"]
    assert (tmp_path / "killed").exists() == bool(fatal)


def test_several_workers_read_one_large_pair_and_this_process_nothing(scheduler, traces, tmp_path):
    large = watched(traces[0], tmp_path).entries[-1]
    with patch.object(engine, "BLOCK", 8), on_cluster(scheduler):
        assert measure(View(large), View(large)).elements == large.size
        verify([large])
    readers = {int(file.name) for file in tmp_path.iterdir()}
    assert len(readers) > 1
    assert os.getpid() not in readers


def test_the_command_hands_the_work_to_the_cluster(scheduler, traces):
    with patch.object(cluster, "_packed", wraps=cluster._packed) as sent:
        printed = compare(*traces, "--scheduler", scheduler, "--json", "-").stdout
    assert sent.called
    assert printed == compare(*traces, "--json", "-").stdout


def test_a_file_that_is_open_here_is_measured_here(scheduler, traces):
    sides = traces[0].with_suffix(".npz"), traces[1]
    with on_cluster(scheduler):
        report = tracediff.compare(*sides).to_dict()
    assert report == tracediff.compare(*sides).to_dict()


def test_relative_paths_mean_the_same_files_to_the_workers(scheduler, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.ones(5))
    with on_cluster(scheduler):
        assert tracediff.compare("a.npy", "a.npy").passed


def test_damage_that_a_worker_finds_is_reported_as_damage(scheduler, traces, tmp_path):
    copy = shutil.copytree(traces[0], tmp_path / "copy")
    chunk = next(entry.data for entry in tracediff.open(copy) if entry.name == "x7")
    flip_bit(copy / chunk.key, (chunk.offset or 0) + 100)
    with on_cluster(scheduler), pytest.raises(DamagedTraceError, match=r"'x7' .* fails its check"):
        verify(tracediff.open(copy))


def test_workers_read_an_archive_themselves(scheduler, traces, tmp_path):
    sides = shutil.make_archive(tmp_path / "a", "zip", traces[0]), traces[1]
    local = tracediff.compare(*sides).to_dict()
    with patch.object(cluster, "run_batch", None), on_cluster(scheduler):
        assert tracediff.compare(*sides).to_dict() == local


def test_results_arrive_over_a_link_that_is_slower_than_the_looks(scheduler, traces):
    from distributed import Client

    fetch, fetches = Client._gather_remote, []

    async def slowly(*args):
        fetches.append(args)
        assert len(fetches) < 10, "the fetch is begun again and again"
        response = await fetch(*args)
        await asyncio.sleep(0.3)
        return response

    entry = tracediff.open(traces[0]).entries[0]
    with (
        patch.object(cluster, "_SECONDS_BETWEEN_LOOKS", 0.05),
        patch.object(Client, "_gather_remote", slowly),
        on_cluster(scheduler),
    ):
        verify([entry])
    assert len(fetches) == 1


class OnlyHere:
    def __init__(self):
        self.home = os.getpid()

    def verify(self):
        if os.getpid() != self.home:
            raise DamagedTraceError("a", "its data is missing")


def test_a_trace_that_the_workers_cannot_see_is_not_called_damaged(scheduler, traces):
    entry = tracediff.open(traces[0]).entries[0].replace(data=OnlyHere())
    with on_cluster(scheduler), pytest.raises(TracediffError, match="at the same paths"):
        verify([entry])


def test_workers_of_another_version_are_refused(scheduler, traces):
    with (
        patch.object(cluster, "VERSION", "0.0"),
        on_cluster(scheduler),
        pytest.raises(TracediffError, match=r"a worker has tracediff .* have tracediff 0\.0\."),
    ):
        tracediff.compare(*traces)


def test_a_cluster_with_no_workers_is_not_waited_on_for_ever(traces, tmp_path):
    with (
        patch.multiple(cluster, _SECONDS_WITHOUT_WORKERS=0.1, _SECONDS_BETWEEN_LOOKS=0.1),
        node(tmp_path) as address,
        on_cluster(address),
        pytest.raises(TracediffError, match="has no workers"),
    ):
        tracediff.compare(*traces)


def test_a_scheduler_that_dies_is_an_error(traces, tmp_path):
    with (
        patch.object(cluster, "_SECONDS_TO_CONNECT", 3),
        ExitStack() as scheduler,
        on_cluster(scheduler.enter_context(node(tmp_path))),
    ):
        scheduler.close()
        with pytest.raises(TracediffError, match="Check that it is running"):
            tracediff.compare(*traces)


@pytest.mark.parametrize("form", ["tcp://127.0.0.1:{}", "", "nonsense://127.0.0.1:{}"])
def test_a_scheduler_that_is_not_there_is_named(form):
    with socket.socket() as silent, patch.object(cluster, "_SECONDS_TO_CONNECT", 0.3):
        silent.bind(("127.0.0.1", 0))
        address = form.format(silent.getsockname()[1])
        with pytest.raises(TracediffError, match=f"scheduler at '{address}'"), on_cluster(address):
            pass


def test_without_dask_the_extra_is_named():
    with (
        patch.dict(sys.modules, distributed=None),
        pytest.raises(TracediffError, match=r"tracediff-ml\[dask\]"),
        on_cluster("unused"),
    ):
        pass

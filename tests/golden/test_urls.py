import os
import subprocess
import sys
from itertools import count
from uuid import uuid4

import fsspec
import numpy as np
import pytest
import s3fs
from fsspec.implementations.memory import MemoryFileSystem

import tracediff
from tests import toys
from tests.golden.commands import archived, contents, run, some_tensors
from tests.golden.s3 import Flaky, served
from tests.trace.building import write_trace
from tracediff.trace.stores import urls

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def endpoint():
    flaky = Flaky()
    with served(flaky) as url, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        patch.setattr(s3fs.S3FileSystem, "retries", 2)
        s3fs.S3FileSystem.clear_instance_cache()
        yield flaky
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def server(endpoint):
    endpoint.reset()
    return endpoint


@pytest.fixture
def s3(server):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def folder(tmp_path):
    return write_trace(tmp_path / "t", some_tensors())


@pytest.fixture
def uploaded(s3, bucket, folder):
    s3.put(str(folder), f"{bucket}/t", recursive=True)
    return f"{bucket}/t"


def test_an_archive_goes_to_a_url_and_every_command_reads_it_there(s3, bucket, tmp_path):
    trace = toys.run(tmp_path / "t", toys.net(1))
    url = archived(trace, f"{bucket}/goldens/t.zip")
    assert s3.cat_file(url) == archived(trace, tmp_path / "t.zip").read_bytes()
    assert run("compare", url, trace).startswith("PASS")
    assert url in run("verify", url)
    assert "head.weight" in run("show", url, "head.weight")
    assert "[[pair]]" in run("align", url, trace, "-o", "-")
    run("extract", url, "head", "-o", tmp_path / "head")
    assert set(tracediff.load_call(tmp_path / "head").parameters) == {"weight", "bias"}


def test_a_replay_is_fed_from_a_url(bucket, tmp_path):
    script = tmp_path / "model.py"
    script.write_text("import mlx.core as mx, mlx.nn as nn\nnn.Linear(4, 3)(mx.ones((2, 4)))\n")
    command = [sys.executable, "-m", "tracediff"]
    subprocess.run([*command, "record", "-o", tmp_path / "t", script], check=True)
    url = archived(tmp_path / "t", f"{bucket}/t.zip")
    subprocess.run([*command, "replay", url, "--weights", "-o", tmp_path / "r", script], check=True)
    assert tracediff.compare(url, tmp_path / "r").passed


@pytest.mark.usefixtures("unpacked")
def test_a_folder_is_listed_in_pages_and_each_chunk_is_fetched_once(server, uploaded, folder):
    server.reset()
    assert tracediff.compare(uploaded, folder).passed
    assert sum("continuation-token" in request for request in server.requests) >= 2
    fetched = [request for request in server.requests if "/c.0.0" in request]
    assert len(fetched) == len(set(fetched)) == len(some_tensors())
    assert "every checksum matches" in run("verify", f"{uploaded}/")


def test_opening_an_archive_does_not_download_it(server, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "_PAGE", 1 << 14)
    noise = np.random.default_rng(0).standard_normal(1 << 16)
    url = archived(write_trace(tmp_path / "t", {"x": noise}), f"{bucket}/t.zip")
    server.reset()
    [entry] = tracediff.open(url)
    assert sum(request.startswith("GET") for request in server.requests) <= 5
    assert entry.read().tobytes() == noise.tobytes()


def test_a_pack_is_fetched_once_for_all_its_tensors(server, uploaded, folder):
    server.reset()
    assert tracediff.compare(uploaded, folder).passed
    assert sum("pack/c.0" in request for request in server.requests) == 1


@pytest.mark.usefixtures("unpacked")
def test_a_missing_key_names_its_tensor(s3, uploaded, folder):
    s3.rm_file(*s3.glob(f"{uploaded}/*layer4/c.0.0"))
    with pytest.raises(tracediff.TracediffError, match=r"damaged: .*'layer4'.* is missing"):
        tracediff.compare(uploaded, folder)


@pytest.mark.usefixtures("unpacked")
def test_a_key_that_vanishes_after_the_listing_names_its_tensor(s3, uploaded):
    first, second, *_ = tracediff.open(uploaded)
    first.read()
    s3.rm_file(*s3.glob(f"{uploaded}/*layer1/c.0.0"))
    with pytest.raises(tracediff.TracediffError, match=r"'layer1'.* is missing"):
        second.read()


def test_a_wrong_url_says_what_is_there(s3, bucket, uploaded, folder):
    assert "there is nothing at" in run("verify", f"{bucket}/missing.zip", status=2)
    assert "there is nothing at" in run("verify", "s3://no-such-bucket/t.zip", status=2)
    assert "cannot write" in run("archive", folder, "s3://no-such-bucket/t.zip", status=2)
    assert "is not a trace" in run("verify", bucket, status=2)
    assert "not a file" in run("archive", folder, uploaded, "--force", status=2)
    assert "Protocol not known" in run("verify", "nonesuch://t.zip", status=2)
    s3.rm(f"{uploaded}/index", recursive=True)
    assert "its index is missing" in run("verify", uploaded, status=2)


@pytest.mark.usefixtures("unpacked")
def test_a_connection_that_drops_once_is_tried_again(server, uploaded, folder):
    tries = count()
    server.drops = lambda request: "layer2/c" in request and next(tries) == 0
    assert contents(uploaded) == contents(folder)
    assert next(tries) == 2


@pytest.mark.usefixtures("unpacked")
def test_a_connection_that_keeps_dropping_is_not_called_damage(server, bucket, uploaded):
    archive = archived(uploaded, f"{bucket}/t.zip")
    server.drops = lambda request: request.startswith("GET") and "layer2/c" in request
    assert "cannot read 'layer2'" in run("verify", uploaded, status=2)
    server.drops = lambda request: request.startswith("GET") and "t.zip?" in request
    assert "Check the URL, the network" in run("verify", archive, status=2)


def test_a_failed_upload_leaves_nothing_new(server, s3, bucket, folder, tmp_path):
    old = s3.cat_file(archived(write_trace(tmp_path / "old", some_tensors(1)), f"{bucket}/old.zip"))
    assert "--force" in run("archive", folder, f"{bucket}/old.zip", status=2)
    server.drops = lambda request: request.startswith("PUT")
    for name in ("old.zip", "new.zip"):
        assert "cannot write" in run("archive", folder, f"{bucket}/{name}", "--force", status=2)
    assert [s3.cat_file(key) for key in s3.find(bucket)] == [old]
    server.reset()
    assert contents(archived(folder, f"{bucket}/old.zip", "--force")) == contents(folder)
    assert len(s3.find(bucket)) == 1


def test_half_an_upload_is_removed_where_uploads_are_not_atomic(folder, monkeypatch):
    def put_half(self, source, target, **_):
        self.pipe_file(target, b"PK")

    monkeypatch.setattr(MemoryFileSystem, "put_file", put_half)
    assert "bytes arrived" in run("archive", folder, "memory://half/t.zip", status=2)
    assert not fsspec.filesystem("memory").find("half")


def test_a_dump_at_a_url_is_compared(s3, bucket, folder, tmp_path):
    np.savez(tmp_path / "dump.npz", **some_tensors())
    s3.put_file(str(tmp_path / "dump.npz"), f"{bucket}/dump.npz")
    assert tracediff.compare(f"{bucket}/dump.npz", folder).passed


def test_a_recording_is_not_sent_to_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tracediff.TracediffError, match="tracediff archive"):
        toys.logged("memory://bucket/t", x=1.0)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("memory://user:hunter2@host/t.zip", "memory://host/t.zip"),
        ("memory://user:hun/ter2@host/t.zip", "memory://host/t.zip"),
        ("memory://hunter2@host/t.zip", "memory://host/t.zip"),
        ("memory://host/t@1.zip?signature=hunter2", "memory://host/t@1.zip"),
    ],
)
def test_credentials_are_never_shown(folder, monkeypatch, url, shown):
    def refuse(self, path, **_):
        raise PermissionError(f"{url} refused the password hunter2")

    said = run("archive", folder, url) + run("show", url)
    fsspec.filesystem("memory").rm(url)
    said += run("verify", url, status=2)
    assert said.count(shown) == 3
    if "hunter2" in url:
        monkeypatch.setattr(MemoryFileSystem, "info", refuse)
        said += run("verify", url, status=2) + run("archive", folder, url, status=2)
    assert "ter2" not in said

import getpass
import io
import pickle
import platform
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import zarr

import tracediff
from tests import toys
from tests.golden.commands import archived, contents, run, some_tensors
from tests.trace.building import (
    BEGIN,
    END,
    add,
    flip_bit,
    read_with_stock_zarr,
    write_journal,
    write_trace,
)
from tracediff.golden.anonymity import anonymous
from tracediff.trace.journal import journal_path, read_journal
from tracediff.trace.model import Role
from tracediff.trace.quantized.formats import FORMATS
from tracediff.trace.quantized.packing import Packing
from tracediff.trace.stages import Stage
from tracediff.trace.stores.zipped import Zipped
from tracediff.trace.writer import TraceWriter

ODD_TENSORS = {
    "half": np.array([[1.5, -0.0]], ml_dtypes.bfloat16),
    "same bytes": np.array([[1.5, -0.0]], ml_dtypes.bfloat16).view(np.int32).reshape(()),
    "empty": np.zeros((2, 0), np.float32),
    "zeros": np.zeros((300, 300), np.float32),
    "a/../b": np.array([True, False]),
}


def trained(path, model):
    optimizer = torch.optim.AdamW(model.parameters())
    with tracediff.record(path):
        for _ in range(2):
            optimizer.zero_grad()
            model(toys.tokens()).float().square().mean().backward()
            optimizer.step()
    return path


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("training") / "t", toys.net(2))


@pytest.fixture
def folder(tmp_path):
    return write_trace(tmp_path / "t", some_tensors() | ODD_TENSORS)


def records_in(archive):
    with zipfile.ZipFile(archive) as members:
        return list(read_journal(io.BytesIO(members.read("index/rank-0.jsonl"))))


def test_an_archive_holds_what_its_folder_holds_in_less_space(folder, tmp_path):
    archive = archived(folder, tmp_path / "deep" / "t.zip")
    assert contents(archive) == contents(folder)
    assert archive.stat().st_size < ODD_TENSORS["zeros"].nbytes / 10
    assert "every checksum matches" in run("verify", archive)
    assert list(archive.parent.iterdir()) == [archive]


def test_stock_zarr_opens_an_archive(folder, tmp_path):
    archive = archived(folder, tmp_path / "t.zip")
    with zarr.storage.ZipStore(archive) as store, zipfile.ZipFile(archive) as members:
        journal = zipfile.Path(members, "index/rank-0.jsonl")
        arrays = read_with_stock_zarr(zarr.open(store, mode="r"), journal)
    for name, tensor in (some_tensors() | ODD_TENSORS).items():
        assert (arrays[name].shape, arrays[name].tobytes()) == (tensor.shape, tensor.tobytes())


def test_the_same_trace_gives_the_same_bytes(training, tmp_path):
    first = archived(training, tmp_path / "first.zip")
    copy = shutil.copytree(training, tmp_path / "elsewhere", copy_function=shutil.copy)
    (copy / ".DS_Store").write_bytes(b"stray")
    for number, source in enumerate([copy, first]):
        assert archived(source, tmp_path / f"{number}.zip").read_bytes() == first.read_bytes()
    with zipfile.ZipFile(first) as members:
        assert {member.date_time for member in members.infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_every_command_reads_an_archive(training, tmp_path):
    archive = archived(training, tmp_path / "any name")
    assert run("compare", archive, training).startswith("PASS")
    assert "head.weight" in run("show", archive, "head.weight")
    assert "[[pair]]" in run("align", archive, training, "-o", "-")
    run("extract", archive, "blocks.1", "-o", tmp_path / "from archive")
    run("extract", training, "blocks.1", "-o", tmp_path / "from folder")
    assert contents(tmp_path / "from archive") == contents(tmp_path / "from folder")
    archive.rename(tmp_path / "golden.zip")
    assert "golden.zip" in run("show", tmp_path)


def test_ranks_and_what_a_later_version_wrote_are_kept(tmp_path):
    for rank in range(2):
        writer = TraceWriter(tmp_path / "t", rank=rank, ranks=2)
        writer.withdraw(add(writer, "withdrawn", np.ones(3)))
        writer.mark_fed(add(writer, "x", np.full(2, rank)))
        writer.close()
    with journal_path(tmp_path / "t", 0).open("rb") as file:
        *records, end = read_journal(file)
    records[3][1]["later"] = [1]
    write_journal(tmp_path / "t", *records, ("later", {"a": 1}), end)
    archive = archived(tmp_path / "t", tmp_path / "t.zip")
    trace = tracediff.open(archive)
    assert trace.complete
    assert [(e.rank, e.fed, e.read().tolist()) for e in trace] == [
        (0, True, [0, 0]),
        (1, True, [1, 1]),
    ]
    _, (_, entry), _, later, _ = records_in(archive)
    assert (entry["later"], later) == ([1], ("later", {"a": 1}))


def test_a_quantised_tensor_stays_packed_in_an_archive_and_an_extract(tmp_path):
    packing = Packing(FORMATS["qint8"], (2, 2), (2, 2), "float32")
    packed = packing.joined(1.0, [np.float32([0.5])], np.int8([2, 4, -6, 8]))
    writer = TraceWriter(tmp_path / "t")
    call = writer.add_call(parent=None, step=0, root="Net", path="", type="Net")
    about = {"stage": Stage.LOGITS, "step": 0, "role": Role.OUTPUT, "call": call.id}
    writer.add_entry(packed, name="output", **about)
    writer.close()
    run("extract", archived(tmp_path / "t", tmp_path / "t.zip"), "Net", "-o", tmp_path / "part")
    for name in ("t.zip", "part"):
        run("verify", tmp_path / name)
        [entry] = tracediff.open(tmp_path / name)
        assert (entry.dtype, entry.read().tolist()) == ("qint8", [[1, 2], [-3, 4]])


def test_a_dump_can_be_archived(tmp_path):
    np.savez(tmp_path / "dump.npz", **some_tensors())
    archive = archived(tmp_path / "dump.npz", tmp_path / "dump.zip")
    assert contents(archive) == contents(tmp_path / "dump.npz")
    assert tracediff.compare(archive, tmp_path / "dump.npz").passed


def test_an_incomplete_trace_stays_incomplete(folder, tmp_path):
    journal = journal_path(folder, 0)
    journal.write_bytes(journal.read_bytes()[:-5])
    assert "incomplete" in run("archive", folder, tmp_path / "t.zip")
    assert "incomplete" in run("verify", tmp_path / "t.zip", status=2)
    assert tracediff.compare(tmp_path / "t.zip", tmp_path / "t.zip").verdict == "inconclusive"


@pytest.mark.usefixtures("unpacked")
def test_damage_is_not_archived_and_the_old_archive_stays(folder, tmp_path):
    old = archived(folder, tmp_path / "out" / "t.zip").read_bytes()
    flip_bit(next(folder.glob("*layer3/c.0.0")), 5)
    assert "'layer3'" in run("archive", folder, tmp_path / "out" / "t.zip", "--force", status=2)
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [old]


def test_only_an_archive_is_replaced_and_only_under_force(folder, tmp_path):
    archive = archived(folder, tmp_path / "t.zip")
    assert "--force" in run("archive", folder, archive, status=2)
    run("archive", archive, archive, "--force", "--include", "*", status=2)  # It has no modules.
    assert contents(archived(archive, archive, "--force")) == contents(folder)
    np.savez(tmp_path / "mine.npz", x=1)
    assert "never replaced" in run("archive", folder, tmp_path / "mine.npz", "--force", status=2)
    assert "not a file" in run("archive", folder, folder, "--force", status=2)
    assert "cannot write" in run("archive", folder, archive / "below a file", status=2)


@pytest.mark.parametrize(
    "options",
    [
        ["--stage", "logits"],
        ["--stage", "activations"],
        ["--stage", "gradients", "--stage", "loss"],
        ["--stage", "updates", "--stage", "parameters"],
        ["--include", "blocks.1"],
        ["--include", "*.down", "--stage", "activations"],
    ],
    ids=" ".join,
)
def test_a_filtered_archive_says_so_and_still_finds_a_fault(training, tmp_path, options):
    archive = archived(training, tmp_path / "t.zip", *options)
    assert 0 < len(tracediff.open(archive)) < len(tracediff.open(training))
    report = tracediff.compare(archive, training)
    assert report.passed, str(report)
    assert "reference: filtered to" in str(report)
    assert "candidate: filtered to" in str(tracediff.compare(training, archive))
    faulty = toys.net(2)
    faulty.blocks[1].function = torch.relu
    assert tracediff.compare(archive, trained(tmp_path / "faulty", faulty)).verdict == "fail"


def test_a_filter_keeps_no_byte_of_what_it_leaves_out(training, tmp_path):
    archive = archived(training, tmp_path / "t.zip", "--stage", "logits")
    with zipfile.ZipFile(archive) as members:
        stored = sum(m.file_size for m in members.infolist() if "/c." in m.filename)
    kept = tracediff.open(archive)
    assert {entry.stage for entry in kept} == {"logits"}
    assert stored == sum(entry.read().nbytes for entry in kept)


def test_an_archive_with_no_output_never_passes(training, tmp_path):
    archive = archived(training, tmp_path / "t.zip", "--stage", "inputs")
    assert "no output could be compared" in run("compare", archive, training, status=[1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--include", "head", "--include", "haed"], "selected by --include haed"),
        (["--stage", "updates"], "Add --stage parameters"),
        (["--stage", "logit"], "Did you mean 'logits'"),
        (["--stage", "logits", "--stage", "loss"], "selected by --stage loss"),
    ],
)
def test_a_filter_that_selects_nothing_is_refused(tmp_path, options, message):
    trace = toys.run(tmp_path / "t", toys.net(1))
    assert message in run("archive", trace, tmp_path / "t.zip", *options, status=2)
    assert not (tmp_path / "t.zip").exists()


def test_a_trace_with_no_tensor_is_refused(tmp_path):
    empty = write_journal(tmp_path / "t", BEGIN, END)
    assert "holds no tensor" in run("archive", empty, tmp_path / "t.zip", status=2)


def test_an_anonymous_archive_does_not_tell_where_or_when_it_was_made(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_dump_to={tmp_path}/a b --xla_ptx_file=thesis/k.ptx")
    monkeypatch.setattr(platform, "node", lambda: "workstation-7")
    model = toys.net(1)
    model.head.checkpoint = f"/home/{getpass.getuser()}/my models/a"
    trace, repeated = (toys.run(tmp_path / name, model) for name in ("t", "again"))
    secrets = [str(tmp_path), str(Path(__file__).parents[1]), "workstation-7", "recorded"]
    secrets += ["XLA_FLAGS", "thesis"]
    plain = str(records_in(archived(trace, tmp_path / "plain.zip")))
    hidden = str(records_in(archived(trace, tmp_path / "hidden.zip", "--anonymous")))
    assert [(secret in plain, secret in hidden) for secret in secrets] == [(True, False)] * 6
    assert "/home/" not in plain
    assert "'toys.py:" in hidden
    assert "command" not in hidden
    assert tracediff.compare(tmp_path / "hidden.zip", trace).passed
    again = archived(repeated, tmp_path / "again.zip", "--anonymous")
    assert again.read_bytes() == (tmp_path / "hidden.zip").read_bytes()


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (r"C:\Users\A B\model", "<path>"),
        ("~/models/a", "<path>"),
        ("read s3://bucket/key and '../a/b' twice", "read <path> and '<path>' twice"),
        ("1/2 of input / output, in org/model", "1/2 of input / output, in org/model"),
    ],
)
def test_paths_are_told_from_other_text(text, kept):
    assert anonymous(("note", {"text": text})) == ("note", {"text": kept})


def test_tensors_can_be_read_in_another_process(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("stored.npz", x=np.arange(3))
    np.savez_compressed("deflated.npz", x=np.arange(4))
    paths = ["t", archived("t", "t.zip"), f"file://{folder}", "stored.npz", "deflated.npz"]
    paths += [f"file://{tmp_path}/{name}" for name in ("t.zip", "stored.npz")]
    data = [tracediff.open(path).entries[0].data for path in paths]
    script = "import pickle, sys\nfor d in pickle.load(sys.stdin.buffer): print(d.bits().sum())"
    done = subprocess.run(
        [sys.executable, "-c", script], input=pickle.dumps(data), capture_output=True, cwd=folder
    )
    assert done.stdout.decode().split() == [str(item.bits().sum()) for item in data], done.stderr


def test_a_tensor_is_inflated_once_and_not_into_memory(tmp_path, monkeypatch):
    large = np.tile(np.arange(1024, dtype=np.float32), 8192)
    archive = archived(write_trace(tmp_path / "t", {"x": large}), tmp_path / "t.zip")
    [entry], opened = tracediff.open(archive), []
    original = Zipped.open
    monkeypatch.setattr(Zipped, "open", lambda *args: opened.append(1) or original(*args))
    tracemalloc.start()
    entry.data.verify()
    sums = {entry.data.bits().sum() for _ in range(3)}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (sums, opened) == ({large.sum()}, [1])
    assert peak < large.nbytes / 8


def test_local_traces_need_no_slow_library(tmp_path):
    archive = archived(write_trace(tmp_path / "t", some_tensors()), tmp_path / "t.zip")
    script = (
        "import sys, tracediff; assert tracediff.compare(*sys.argv[1:]).passed;"
        "print(sorted({'zarr', 'fsspec', 'ml_dtypes'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, archive, tmp_path / "t"]
    assert subprocess.check_output(command).strip() == b"[]"

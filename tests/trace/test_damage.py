import errno
import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import tracediff
from tests.trace.building import BEGIN, END, add, flip_bit, write_journal, write_trace
from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.trace.journal import JournalWriter, journal_path, read_journal
from tracediff.trace.model import OptimizerRun, Role
from tracediff.trace.stages import Stage
from tracediff.trace.writer import TraceWriter

ENTRY = {"id": 0, "name": "x", "stage": "logits", "step": 0, "role": "named"}
ENTRY |= {"dtype": "float32", "shape": [2]}
CALL = {"id": 0, "parent": None, "step": 0, "root": "", "path": "", "type": "Net"}


@pytest.fixture
def folder(tmp_path):
    return write_trace(tmp_path / "t", {"fc.weight": np.arange(6.0), "fc.bias": np.ones(2)})


def move_out_and_link(path, outside):
    path.symlink_to(path.rename(outside))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda chunk, _: flip_bit(chunk, 17), "fails its checksum"),
        (lambda chunk, _: chunk.write_bytes(chunk.read_bytes()[:-8]), "has 40 bytes"),
        (lambda chunk, _: chunk.write_bytes(chunk.read_bytes() * 2), "has 96 bytes"),
        (lambda chunk, _: chunk.write_bytes(b""), "has 0 bytes"),
        (lambda chunk, _: chunk.unlink(), "is missing"),
        (lambda chunk, _: shutil.rmtree(chunk.parent), "is missing"),
        (move_out_and_link, "is a link"),
        (lambda chunk, outside: move_out_and_link(chunk.parent, outside), "is a link"),
    ],
)
@pytest.mark.usefixtures("unpacked")
def test_a_damaged_chunk_names_its_tensor_and_spares_the_others(folder, damage, problem):
    [chunk] = folder.glob("*weight/c.0")
    damage(chunk, folder.parent / "outside")
    weight, bias = tracediff.open(folder)
    with pytest.raises(DamagedTraceError, match=rf"is damaged: .*'fc.weight'.* {problem}"):
        weight.read()
    assert bias.read().sum() == 2


def test_a_forbidden_chunk_is_an_error_but_not_damage(folder, monkeypatch):
    def forbid(*args, **kwargs):
        raise PermissionError(errno.EACCES, "Permission denied")

    data = tracediff.open(folder).entries[0].data
    monkeypatch.setattr(Path, "open", forbid)
    for read in (data.verify, data.bits):
        with pytest.raises(TracediffError, match=r"^cannot read 'fc.weight'.*Permission denied"):
            read()


def test_a_journal_cut_anywhere_opens_as_incomplete(folder):
    journal = journal_path(folder, 0)
    whole = journal.read_bytes()
    for length in range(len(whole)):
        journal.write_bytes(whole[:length])
        trace = tracediff.open(folder)
        assert not trace.complete
        assert "killed" in trace.ending
        assert len(trace) == max(whole[:length].count(b"\n") - 1, 0)


def test_a_flipped_bit_anywhere_in_the_journal_is_damage(folder):
    journal = journal_path(folder, 0)
    for position in range(journal.stat().st_size - 1):
        flip_bit(journal, position)
        with pytest.raises(DamagedTraceError, match=r"rank-0.jsonl, line \d fails its checksum"):
            tracediff.open(folder)
        flip_bit(journal, position)


@pytest.mark.parametrize("order", [(0, 2, 3), (0, 2, 1, 3), (0, 1, 1, 2, 3), (1, 2, 3)])
def test_a_line_lost_moved_or_repeated_is_damage(folder, order):
    journal = journal_path(folder, 0)
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[n] for n in order))
    with pytest.raises(DamagedTraceError, match="fails its checksum"):
        tracediff.open(folder)


def test_windows_line_endings_are_not_damage(folder):
    journal = journal_path(folder, 0)
    journal.write_bytes(journal.read_bytes().replace(b"\n", b"\r\n"))
    assert tracediff.open(folder).complete


def test_a_failed_recording_says_why(tmp_path):
    writer = TraceWriter(tmp_path)
    add(writer, "x", np.ones(1))
    writer.close("the program raised KeyError")
    trace = tracediff.open(tmp_path)
    assert (trace.complete, trace.ending, len(trace)) == (False, "the program raised KeyError", 1)


@pytest.mark.parametrize(
    ("optimized", "failure", "provisional"),
    [(False, "killed", ["gradient", "update"]), (True, "killed", ["update"]), (False, None, [])],
)
def test_the_last_step_of_a_crash_is_provisional(tmp_path, optimized, failure, provisional):
    writer = TraceWriter(tmp_path)
    for step in range(2):
        add(writer, "gradient", np.ones(1), step=step, stage=Stage.GRADIENTS, role=Role.GRADIENT)
        add(writer, "update", np.ones(1), step=step, stage=Stage.UPDATES, role=Role.PARAMETER)
    if optimized:
        writer.add_optimizer_run(OptimizerRun(step=1, type="SGD", settings={}))
    writer.close(failure)
    found = sorted((entry.name, entry.step) for entry in tracediff.open(tmp_path).provisional)
    assert found == [(name, 1) for name in provisional]


def test_an_interrupt_after_a_line_does_not_break_the_chain():
    class Interrupted(io.BytesIO):
        def write(self, data):
            written = super().write(data)
            if b"note" in data:
                raise KeyboardInterrupt
            return written

    journal = JournalWriter(file := Interrupted())
    journal.append(*BEGIN)
    with pytest.raises(KeyboardInterrupt):
        journal.append("note", {"text": ""})
    journal.append(*END)
    assert list(read_journal(io.BytesIO(file.getvalue()))) == [BEGIN, END]


def test_a_full_disk_leaves_no_half_line():
    class SmallDisk(io.BytesIO):
        def write(self, data):
            if self.tell() >= 200:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data[: 200 - self.tell()])

    file = SmallDisk()
    journal = JournalWriter(file)
    journal.append(*BEGIN)
    with pytest.raises(OSError, match="No space"):
        journal.append("note", {"text": "x" * 500})
    journal.append(*END)
    assert list(read_journal(io.BytesIO(file.getvalue()))) == [BEGIN, END]


def test_a_lost_index_is_damage_and_not_a_plain_zarr_store(folder):
    shutil.rmtree(folder / "index")
    metadata = folder / "zarr.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()), indent=4))
    with pytest.raises(DamagedTraceError, match="its index is missing"):
        tracediff.open(folder)


def test_a_second_copy_of_a_journal_does_not_double_the_entries(folder):
    shutil.copy(journal_path(folder, 0), folder / "index" / "rank-0 copy.jsonl")
    with pytest.raises(DamagedTraceError, match=r"rank-0 copy.jsonl, the records are .* rank 0"):
        tracediff.open(folder)


@pytest.mark.parametrize("part", ["index", "index/rank-0.jsonl"])
def test_an_index_that_is_a_link_is_refused(folder, part):
    move_out_and_link(folder / part, folder.parent / "outside")
    with pytest.raises(DamagedTraceError, match="is a link"):
        tracediff.open(folder)


def test_a_link_to_a_whole_trace_opens(folder):
    (link := folder.with_name("latest")).symlink_to(folder)
    assert [entry.read().sum() for entry in tracediff.open(link)] == [15, 2]


@pytest.mark.parametrize("key", ["../c.0", "/tmp/c", "a/../../b/c", "..\\a/c", "a/c\n", "C:/c", ""])
def test_a_chunk_outside_the_trace_is_refused(tmp_path, key):
    write_journal(tmp_path, BEGIN, ("entry", ENTRY | {"chunk": key, "checksum": "0"}), END)
    with pytest.raises(DamagedTraceError, match="'x' is said to lie outside the trace"):
        tracediff.open(tmp_path)


@pytest.mark.parametrize(
    ("records", "problem"),
    [
        ([("entry", ENTRY | {"shape": [-1]})], "impossible shape"),
        ([("entry", ENTRY | {"shape": [0, 10**30]})], "impossible shape"),
        ([("entry", ENTRY | {"shape": [1] * 65})], "impossible shape"),
        ([("entry", ENTRY | {"name": 3})], "not valid: Expected `str`, got `int` - at `\\$.name`"),
        ([("entry", ENTRY | {"step": -1})], "not valid: Expected `int` >= 0 - at `\\$.step`"),
        ([("entry", ENTRY | {"stage": "other"})], "Invalid enum value"),
        ([("entry", ENTRY | {"call": 0})], "call that has not begun"),
        ([("entry", ENTRY | {"chunk": "a/c"})], "lacks its 'checksum'"),
        ([("entry", ENTRY)] * 2, "two entries share an id"),
        ([("call", CALL)] * 2, "two calls share an id"),
        ([("call", CALL | {"parent": 0})], "call that has not begun"),
        ([("withdraw", {"id": 4})], "never added"),
        ([("optimizer", {"parameters": [1]})], "optimizer record is not valid: Expected `str`"),
        ([("call", CALL | {"step": -1})], "call record is not valid: Expected `int` >= 0"),
        ([("call", CALL | {"lines": ["a"]})], "call record is not valid: Expected `int"),
        ([BEGIN], "'begin' is out of place"),
        ([END], "'end' is out of place"),
    ],
)
def test_impossible_records_are_damage(tmp_path, records, problem):
    with pytest.raises(DamagedTraceError, match=problem):
        tracediff.open(write_journal(tmp_path, BEGIN, *records, END))


def test_unknown_records_and_fields_are_passed_over(tmp_path):
    write_journal(tmp_path, BEGIN, ("later", {"a": 1}), ("entry", ENTRY | {"later": 1}), END)
    trace = tracediff.open(tmp_path)
    assert (trace.complete, [entry.name for entry in trace]) == (True, ["x"])


def test_a_newer_journal_asks_for_an_upgrade(tmp_path):
    with pytest.raises(TracediffError, match=r"trace format 99, .* Upgrade tracediff"):
        tracediff.open(write_journal(tmp_path, ("begin", {"format": 99})))


def test_a_newer_format_with_another_index_is_not_called_damaged(folder):
    shutil.rmtree(folder / "index")
    (folder / "zarr.json").write_text('{"attributes": {"tracediff": {"format": 99}}}')
    with pytest.raises(TracediffError, match="Upgrade tracediff"):
        tracediff.open(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "there is nothing at"),
        ("x" * 5000, "cannot read|there is nothing at"),
        ("t/zarr.json", "is not a trace"),
        (".", r"is a folder of traces\. Name one: .*t\."),
    ],
    ids=["missing", "too long", "a file", "a folder of traces"],
)
def test_other_paths_say_what_they_are(folder, name, message):
    np.save(folder.parent / "stray.npy", np.ones(1))
    with pytest.raises(TracediffError, match=message):
        tracediff.open(folder.parent / name)


def test_the_error_can_cross_between_processes():
    error = DamagedTraceError("t", "its index is missing")
    assert str(pickle.loads(pickle.dumps(error))) == str(error)

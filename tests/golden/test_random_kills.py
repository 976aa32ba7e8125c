"""However a recording ends early, what it wrote opens, and it never passes."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest

import tracediff
from tests.golden.commands import contents, run
from tests.trace.building import add
from tracediff.trace.destination import claim

pytestmark = pytest.mark.slow

TENSORS = 150
# A job in the background ignores them.
HEED_INTERRUPTS = "signal.signal(signal.SIGINT, signal.default_int_handler)"
SCRIPT = f"""
import os, sys, time
import numpy as np, tracediff

for n in range({TENSORS}):
    tracediff.log(f"t{{n}}", np.full(1 + n * 97 % 20000, n, np.float32))
    os.write(1, b".")
if "wait" in sys.argv:
    time.sleep(60)
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("kills") / "script.py"
    path.write_text(SCRIPT)
    return path


def start(script, output, *options, words=(), first="pass"):
    """`first` runs in the new process. A preexec_fn would fork this one, with its threads."""
    program = f"import resource, signal; {first}; from tracediff.cli import main; main()"
    command = [sys.executable, "-c", program, "record", "-o", output, *options, script, *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0)


@pytest.fixture(scope="module")
def whole(script):
    start(script, script.with_name("whole")).communicate()
    return script.with_name("whole")


def assert_is_a_true_beginning(partial, whole, at_least):
    found = contents(partial)
    assert len(found) >= at_least
    assert found == contents(whole)[: len(found)]
    assert not tracediff.open(partial).complete
    assert "incomplete" in run("verify", partial, status=2)
    assert "the candidate is incomplete" in run("compare", whole, partial, status=2)


def test_50_kills_at_random_moments(script, whole, tmp_path):
    in_the_middle = Counter()
    for seed in range(50):
        chance = random.Random(seed)
        how = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
        process = start(script, tmp_path / str(seed), words=["wait"], first=HEED_INTERRUPTS)
        seen = b"".join(process.stdout.read(1) for _ in range(chance.randint(1, TENSORS // 2)))
        time.sleep(chance.random() / 1000)
        process.send_signal(how)
        rest, errors = process.communicate()
        assert process.returncode == (130 if how == signal.SIGINT else -how), errors
        assert_is_a_true_beginning(tmp_path / str(seed), whole, len(seen + rest))
        in_the_middle[len(seen + rest) < TENSORS] += 1
    assert in_the_middle[True]


def test_an_incomplete_trace_still_shows_a_fault(tmp_path):
    with tracediff.record(tmp_path / "good"):
        tracediff.log("first", 1.0)
        tracediff.log("second", 1.0)
    with pytest.raises(KeyError), tracediff.record(tmp_path / "crashed"):
        tracediff.log("first", 2.0)
        raise KeyError
    report = run("compare", tmp_path / "good", tmp_path / "crashed", status=1)
    assert "first divergence in first" in report


@pytest.mark.parametrize("largest_file", [3_000, 20_000, 50_000])
def test_a_full_disk_ends_the_trace_and_not_the_program(script, whole, tmp_path, largest_file):
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({largest_file}, {largest_file}))"
    # Unlike a full disk, this limit counts the hole at the end of a new pack.
    small_packs = "from tracediff.trace import packs; packs.PACK_BYTES = 2000"
    process = start(script, tmp_path / "t", first=f"{limit}; {small_packs}")
    dots, errors = process.communicate()
    assert (process.returncode, len(dots)) == (2, TENSORS)
    assert b"is incomplete: File too large" in errors
    assert b"Traceback" not in errors
    assert_is_a_true_beginning(tmp_path / "t", whole, 1)


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_recordings_that_race_for_one_path_do_not_mix(script, whole, tmp_path, options):
    if options:
        start(script, tmp_path / "t").communicate()
    racers = [start(script, tmp_path / "t", *options) for _ in range(3)]
    errors = [racer.communicate()[1] for racer in racers]
    assert {racer.returncode for racer in racers} in ({0}, {0, 2}), errors
    assert contents(tmp_path / "t") == contents(whole)
    run("verify", tmp_path / "t")


def test_a_recording_whose_folder_was_moved_stays_out_of_its_successor(tmp_path):
    first = claim(tmp_path / "t", force=False)
    (tmp_path / "t").rename(tmp_path / "moved")
    second = claim(tmp_path / "t", force=False)
    with pytest.raises(OSError, match="moved or deleted"):
        add(first.writer, "x", np.zeros(2))
    add(second.writer, "x", np.ones(2))
    first.writer.close("stopped")
    second.complete()
    assert [entry.read().tolist() for entry in tracediff.open(tmp_path / "t")] == [[1, 1]]


@pytest.mark.parametrize("has_journal", [False, True])
def test_a_recording_killed_before_its_first_record_can_be_replaced(tmp_path, has_journal):
    (tmp_path / "index").mkdir()
    if has_journal:
        (tmp_path / "index" / "rank-0.jsonl").touch()
    with tracediff.record(tmp_path, force=True):
        tracediff.log("x", 1.0)
    assert tracediff.open(tmp_path).complete

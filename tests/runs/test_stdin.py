"""Every run gets the same standard input."""

import os
import subprocess
import sys

import pytest

TWICE = """
import sys
from pathlib import Path
from tracediff.runs.stdin import SharedInput

shared = SharedInput(Path(sys.argv[1]))
for source in sys.argv[2:]:
    with shared.given_to([sys.executable, "-c", f"import sys; print({source})"]) as process:
        process.wait()
"""
ALL, LINE = "len(sys.stdin.buffer.read())", "input()"


def printed(tmp_path, *sources, **options):
    words = [sys.executable, "-c", TWICE, tmp_path / "spool", *sources]
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, **options).stdout.split()


@pytest.mark.parametrize("size", [0, 1, 1_000_000])
def test_a_pipe(tmp_path, size):
    assert printed(tmp_path, ALL, "0", ALL, input="x" * size) == [str(size), "0", str(size)]


def test_the_first_read_gets_as_much_in_each_run(tmp_path):
    first = "len(sys.stdin.buffer.read1())"
    assert printed(tmp_path, first, first, input="a line") == ["6", "6"]


def test_a_later_run_may_read_further(tmp_path):
    assert printed(tmp_path, LINE, ALL, LINE, input="a\n" * 500_000) == ["a", "1000000", "a"]


def test_a_file_is_read_from_where_it_stood(tmp_path):
    (tmp_path / "file").write_text("a\nb\n")
    with (tmp_path / "file").open("rb", buffering=0) as file:
        file.read(2)
        assert printed(tmp_path, LINE, LINE, stdin=file) == ["b", "b"]


@pytest.mark.parametrize(("source", "text"), [("0", b""), (LINE, b"0\n")])
def test_a_pipe_that_stays_open_holds_nothing_up(tmp_path, source, text):
    reading, writing = os.pipe()
    os.write(writing, text)
    assert printed(tmp_path, source, source, stdin=reading) == ["0", "0"]
    os.close(reading), os.close(writing)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can look into a pipe")
def test_what_no_run_reads_is_left_for_the_shells_loop(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"next\n")
    os.close(writing)
    printed(tmp_path, "0", "0", stdin=reading)
    with os.fdopen(reading) as rest:
        assert rest.read() == "next\n"

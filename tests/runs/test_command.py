"""A program's line is run as it was meant, or refused by name."""

import sys
from pathlib import Path

import pytest

from tracediff.errors import TracediffError
from tracediff.runs.command import Command


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    for name in ("a.py", "my port.py", "x=1.py", "one.txt", "two.txt"):
        Path(name).touch()


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("my port.py", Command(["my port.py"])),
        ("x=1.py --n=1", Command(["x=1.py", "--n=1"])),
        ("A='x y' 'my port.py' --n=1", Command(["my port.py", "--n=1"], {"A": "x y"})),
        ("env A=1 B=~/b python a.py", Command(["a.py"], {"A": "1", "B": "/home/me/b"})),
        ("A=1 env B=2 a.py", Command(["a.py"], {"A": "1", "B": "2"})),
        (
            "python3 -u -X utf8 -O a.py -O",
            Command(["a.py", "-O"], flags=("-u", "-X", "utf8", "-O")),
        ),
        ("-m run --n 1", Command(["-m", "run", "--n", "1"])),
        ("python -mrun", Command(["-m", "run"])),
        ("true -m x", Command(["--exec", "true", "-m", "x"])),
        ("a.py '>' \"a && b\" \\; '$X' 5$", Command(["a.py", ">", "a && b", ";", "$X", "5$"])),
        ("a.py ~/data '~/data' (2,3)", Command(["a.py", "/home/me/data", "~/data", "(2,3)"])),
        ("a.py *.txt '*.txt' why?", Command(["a.py", "one.txt", "two.txt", "*.txt", "why?"])),
        ("a.py \\\n  --n 1 ''\n", Command(["a.py", "--n", "1", ""])),
        ("a.py --color #fff", Command(["a.py", "--color", "#fff"])),
    ],
)
def test_a_line_is_read_as_it_would_be_typed(line, meant):
    assert Command.parse(line, "candidate") == meant


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.py > log", "the candidate holds the shell's '>'"),
        ("a.py 2>&1", "'>&'"),
        ("a.py && b.py", "'&&'"),
        ("a.py; b.py", "';'"),
        ("cat x | a.py", "'|'"),
        ("a.py < x", "'<'"),
        ("a.py\nb.py", "'\\n'"),
        ("a.py $HOME", "'$'"),
        ('a.py "${HOME}/x"', "'$'"),
        ("a.py `pwd`", "'`'"),
        ("a.py 'open", "no closing quotation"),
        ("", "names no program"),
        ("python -m", "names no program"),
        ("python -c 'import a'", "the option -c"),
        ("timeout 5 python a.py", "through timeout"),
        ("env -i python a.py", "through env"),
        ("time python a.py", "through time"),
        (f"{Path(sys.executable).with_name('torchrun')} a.py", "-m torch.distributed.run"),
        ("other/bin/python a.py", "no other/bin/python to run"),
        ("python true", "no script at true"),
    ],
)
def test_what_cannot_be_run_is_named_and_its_line_is_not_quoted(line, message):
    with pytest.raises(TracediffError) as refusal:
        Command.parse(f"API_KEY=hunter2 {line}", "candidate")
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)

"""No argument of a program, and no text of a module, can be read in anything that is written."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import tracediff
from tests.golden.commands import run
from tracediff.trace.journal import JournalWriter, journal_path, read_journal

pytestmark = pytest.mark.slow

SECRET = "hunter"
ARGUMENTS = [
    *("--wandb-key", "hunter1", "--hfToken=hunter2", "-phunter3", "hunter4", "--", "--hunter5"),
    *("s3://user:hunter6@host/x", "--model_args", "a=1,token=hunter7", "--pin", "90210417"),
]
SCRIPT = """
import sys, torch

class Model(torch.nn.Linear):
    def forward(self, x, prompt):
        return super().forward(x) * factor

factor = float(sys.argv[1])
torch.manual_seed(0)
model = Model(4, 4)
model.hf_token, model.keys, model.reduction = f"hunter{factor}" * 20, ["hunter8"], "mean"
optimizer = torch.optim.SGD([{"params": model.parameters(), "name": "hunter9"}])
model(torch.ones(2, 4), prompt="hunter10").sum().backward()
optimizer.step()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "train.py").write_text(SCRIPT)
    for name, factor in (("a", "1"), ("b", "2")):
        command = [sys.executable, "-m", "tracediff", "record", "-o", name, "train.py", factor]
        subprocess.run([*command, *ARGUMENTS], cwd=folder, check=True)
    return folder


def everything_written(reference, candidate, out):
    reports = [f"--{name}={out / name}" for name in ("json", "markdown", "junit", "html")]
    texts = [
        run("compare", reference, candidate, "-v", *reports, status=1),
        run("show", "-v", candidate),
        run("show", candidate, "output"),
        run("verify", candidate, status=(0, 2)),
        run("archive", candidate, out / "archive.zip"),
        run("extract", candidate, "Model", "-o", out / "extracted"),
    ]
    with zipfile.ZipFile(out / "archive.zip") as archive:
        texts += [archive.read(name).decode("latin-1") for name in archive.namelist()]
    texts += [path.read_text("latin-1") for path in out.rglob("*") if path.is_file()]
    return "\n".join(texts)


def test_a_new_trace_holds_none(folder, tmp_path):
    stored = "".join(path.read_text("latin-1") for path in folder.glob("[ab]/*/*"))
    assert not re.search(f"{SECRET}|90210417", stored)
    assert SECRET not in everything_written(folder / "a", folder / "b", tmp_path)


def test_a_trace_that_holds_some_opens_whole_and_shows_none(folder, tmp_path):
    old = tmp_path / "old"
    shutil.copytree(folder / "b", old)
    with journal_path(old, 0).open("rb") as file:
        records = list(read_journal(file))
    with journal_path(old, 0).open("wb") as file:
        journal = JournalWriter(file)
        for kind, fields in records:
            if kind == "environment":
                fields |= {key: ["train.py", *ARGUMENTS] for key in ("command", "program")}
            elif kind == "end":
                fields = {"complete": False, "reason": "the program exited with status hunter11"}
            elif "settings" in fields:
                fields["settings"]["hf_token"] = "hunter12"
            journal.append(kind, fields)
    assert tracediff.open(old).calls[0].settings["hf_token"] == "hunter12"
    assert SECRET not in everything_written(folder / "a", old, tmp_path / "out")


def test_a_text_that_differs_still_shows_and_a_common_word_is_kept(folder):
    ours, theirs = (tracediff.open(folder / name).calls[0].settings for name in "ab")
    assert [key for key in ours if ours[key] != theirs[key]] == ["hf_token"]
    assert ours["reduction"] == "mean"


def test_next_names_the_script_and_cannot_be_run_without_its_arguments(folder, monkeypatch):
    monkeypatch.chdir(folder)
    command = "tracediff replay a --isolate --force -o b-replay train.py <its arguments>"
    assert command in run("compare", "a", "b", status=1)
    assert subprocess.run(["sh", "-nc", command], capture_output=True).returncode


def test_a_message_given_to_exit_is_not_stored(tmp_path):
    with pytest.raises(SystemExit), tracediff.record(tmp_path / "t"):
        tracediff.log("x", 1.0)
        sys.exit(f"bad token {SECRET}")
    assert tracediff.open(tmp_path / "t").ending == "the program exited with status 1"

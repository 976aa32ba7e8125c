"""What `check` and `compare` say of a port while it is being written."""

import contextlib
import json
import os
import pty
import re
import shlex
import subprocess
import sys
import venv
from pathlib import Path

import jsonschema
import pytest
import torch
import transformers

import tracediff
from tests.cli import staged_port, t5_port
from tests.cli.test_check import check

pytestmark = pytest.mark.slow

PORT = staged_port.__file__
SCHEMA = json.loads(
    Path(tracediff.__file__).with_name("report").joinpath("summary.schema.json").read_text()
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    path = tmp_path_factory.mktemp("stages") / "reference"
    subprocess.run(
        [sys.executable, "-m", "tracediff", "record", "-o", path, PORT, "reference"], check=True
    )
    return path


@pytest.fixture
def checked(reference):
    def run(words, *options, status):
        done = check(
            reference,
            f"{PORT} {words}",
            "--summary",
            "s.json",
            *options,
            status=status,
            may_raise=True,
        )
        text = Path("s.json").read_bytes()
        assert len(text) < 4000
        jsonschema.validate(summary := json.loads(text), SCHEMA)
        return done, summary["first_divergence"]

    return run


@pytest.mark.parametrize("stage", ["short", "stub"])
def test_a_port_that_is_right_so_far(checked, stage):
    done, first = checked(stage, status=1)
    assert done.stdout.startswith("FAIL  unfinished: agrees through blocks.0; 5 of 14 modules")
    assert "blocks.1 (Block), which takes x [1, 7, 16]" in done.stdout
    assert (first["kind"], first["reference"]) == ("unfinished", "blocks.1")
    done, _ = checked(stage, "--partial", "--junit", "j.xml", "--html", "p.html", status=0)
    assert done.stdout.startswith("PASS  unfinished")
    assert "<failure" not in Path("j.xml").read_text()


@pytest.mark.parametrize("words", ["short wrong", "short no-residual", "short scaled", "wrong"])
def test_a_fault_in_the_part_that_exists_comes_first(checked, words):
    _, first = checked(words, "--partial", status=1)
    assert first["kind"] != "unfinished"


def test_the_summary_has_the_error_the_allowance_and_the_line(checked):
    _, first = checked("wrong", status=1)
    assert first["error"] > first["allowed"] > 0
    assert "gelu" in first["lines"]["candidate"][0]["text"]
    assert json.loads(Path("s.json").read_text())["next"].startswith("tracediff replay")


def test_a_crash_is_compared_as_far_as_it_got_and_never_passes(checked):
    done, _ = checked("raises", "--partial", status=2)
    assert "everything through blocks.0" in done.stdout
    assert json.loads(Path("s.json").read_text())["remarks"][0].startswith("stopped: in layers.1")
    assert "in layers.1. There the reference runs blocks.1" in done.stdout
    plain = subprocess.run([sys.executable, PORT, "raises"], capture_output=True, text=True)
    assert plain.stderr[plain.stderr.index("Traceback") :] in done.stderr


def test_a_divergence_before_a_crash(checked):
    done, first = checked("crash wrong", status=1)
    assert (first["reference"], first["kind"]) == ("blocks.0", "activation")
    assert "blocks.1.down (Linear), which takes input [1, 7, 40]" in done.stdout


def test_weights_that_are_not_loaded_are_named_and_the_logic_is_checked(checked):
    done, first = checked("half-loaded", status=1)
    assert "not loaded" in first["cause"]
    assert "layers.1.fc2.weight  blocks.1.down.weight" in done.stdout
    assert "PASS: with the reference's weights" in done.stdout
    done, _ = checked("unloaded wrong", status=1)
    assert "FAIL: with the reference's weights, first divergence in blocks.0" in done.stdout


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    path = tmp_path_factory.mktemp("t5") / "reference"
    command = "-m", "tracediff", "record", "-o", path, t5_port.__file__, "reference"
    subprocess.run([sys.executable, *command], check=True)
    return path


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("no-weights keys-first", "PASS: with the reference's weights"),
        ("no-ln1 no-ln2", "PASS: with the reference's weights"),
        ("no-weights scaled", "the scale of the attention scores"),
        ("no-weights short", "unfinished: agrees through encoder.block.0;"),
        ("no-weights keys-first numbered", "NOT RUN: the logic was not checked: nothing shows"),
        ("fused no-query no-key no-value", "PASS: with the reference's weights"),
    ],
)
def test_a_port_with_other_names_that_has_not_loaded_its_weights(t5, words, said):
    done = check(t5, f"{t5_port.__file__} {words}", status=1)
    assert "different weights: not loaded" in done.stdout
    assert said in done.stdout


def test_the_manuals_bisection_finds_the_commit_and_skips_one_that_crashes(reference, monkeypatch):
    manual = Path(__file__).parents[2] / "docs" / "porting.md"
    [command] = (x for x in manual.read_text().splitlines() if x.startswith("git bisect run"))
    Path("good").symlink_to(reference)
    Path("repository").mkdir()
    monkeypatch.chdir("repository")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    subprocess.run([*git, "init", "-q"], check=True)
    for number, word in enumerate(["right", "right", "raises", "right", "wrong", "wrong"]):
        Path("run.py").write_text(
            f"import runpy, sys  # {number}\nsys.argv.append({word!r})\n"
            f"runpy.run_path({PORT!r}, run_name='__main__')\n"
        )
        subprocess.run([*git, "add", "run.py"], check=True)
        subprocess.run([*git, "commit", "-qm", f"change {number}"], check=True)
    subprocess.run([*git, "bisect", "start", "HEAD", "HEAD~5"], check=True)
    subprocess.run(shlex.split(command), check=True)
    log = subprocess.run([*git, "bisect", "log"], capture_output=True, text=True).stdout
    assert re.search(r"# skip: .* change 2", log)
    assert re.search(r"# first .?bad.? commit: .* change 4", log)


def test_the_report_offers_a_check_against_the_kept_trace():
    check(f"{PORT} reference", f"KEY=hunter2 {PORT} wrong", "--summary", "s.json", status=1)
    again = json.loads(Path("s.json").read_text())["again"]
    assert (
        again == f"tracediff check traces/check/reference 'KEY=<its value> {PORT} <its arguments>'"
    )
    done = check("traces/check/reference", PORT, status=0)
    assert "recording the reference" not in done.stderr
    assert tracediff.compare("traces/check/reference", "traces/check/candidate")


def test_a_terminal_is_shown_commands_that_can_be_pasted():
    screen, terminal = pty.openpty()
    words = "check", f"{PORT} reference", f"{PORT} wrong", "--summary", "s.json"
    wide = os.environ | {"COLUMNS": "500", "LINES": "24", "NO_COLOR": "1"}
    with subprocess.Popen([sys.executable, "-m", "tracediff", *words], stdout=terminal, env=wide):
        os.close(terminal)
        shown = read_to_the_end(screen)
    assert f"candidate-replay {PORT} wrong" in shown
    assert shlex.quote(f"{PORT} wrong") in shown
    assert f"{PORT} wrong" not in Path("s.json").read_text()


def read_to_the_end(screen):
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:
        while chunk := file.read(1 << 16):
            shown += chunk
    return shown.decode()


def test_a_side_may_have_its_own_interpreter(reference, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("other", symlinks=True)
    done = check(reference, f"other/bin/python {PORT}", status=2)
    assert "other/bin/python, which runs the candidate, has no tracediff" in done.stderr
    [site] = Path("other").glob("lib/*/site-packages")
    ours = Path(torch.__file__).parents[1]
    (site / "ours.pth").write_text(f"import site; site.addsitedir({str(ours)!r})")
    Path("port.py").write_text(
        f"import runpy, sys; print(sys.prefix); runpy.run_path({PORT!r})['port']()"
    )
    assert (
        str(Path("other").resolve())
        in check(reference, "other/bin/python port.py", status=0).stderr
    )


def test_a_failing_report_names_other_versions(monkeypatch):
    for name, value in (("a", 1.0), ("b", 2.0)):
        monkeypatch.setattr(sys.modules["transformers"], "__version__", f"5.{value:.0f}.0")
        with tracediff.record(name):
            tracediff.log("x", value)
    assert "transformers 5.1.0 and 5.2.0" in str(tracediff.compare("a", "b"))


def test_an_encoder_whose_decoder_is_still_to_come():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2
    )
    whole, encoder = (
        transformers.T5ForConditionalGeneration(config),
        transformers.T5EncoderModel(config),
    )
    encoder.load_state_dict(whole.state_dict(), strict=False)
    tokens = torch.randint(50, (1, 7))
    with torch.no_grad():
        with tracediff.record("a"):
            whole.eval()(input_ids=tokens, decoder_input_ids=tokens[:, :3])
        with tracediff.record("b"):
            encoder.eval()(input_ids=tokens)
    report = tracediff.compare("a", "b")
    first = report.first_divergence
    assert (report.verdict, first and first.kind) == ("fail", "unfinished"), str(report)
    assert "agrees through encoder;" in first.cause

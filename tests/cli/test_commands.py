import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import tracediff
from tests.toys import after, logged, net, run
from tracediff.cli import main

HOSTILE = "[bold]x\x1b[2J\n`|</script>"


def command(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder, broken = tmp_path_factory.mktemp("traces"), net()
    after(broken.blocks[1].down, lambda y: 2 * y)
    for name, model in {"reference": net(), "correct": net().bfloat16(), "faulty": broken}.items():
        run(folder / name, model)
    return folder


@pytest.mark.parametrize(
    ("candidate", "status", "start"),
    [
        ("correct", 0, "PASS  no difference in 51 pairs"),
        ("faulty", 1, "FAIL  first divergence in blocks.1.down  (activations, step 0)"),
        ("nowhere", 2, "tracediff: there is nothing at"),
    ],
)
def test_the_exit_status_is_the_verdict(traces, candidate, status, start):
    result = command("compare", traces / "reference", traces / candidate)
    assert result.exit_code == status
    assert result.output.startswith(start)
    assert "\x1b" not in result.output


def test_a_failure_shows_the_observed_and_the_allowed_error(traces):
    output = command("compare", traces / "reference", traces / "faulty").output
    assert "output: error 5.0e-01, allowed " in output
    assert "candidate = 2 x reference; what remains is rounding" in output
    assert len(output.splitlines()) <= 24


def test_the_next_command_runs(traces):
    output = command("compare", traces / "reference", traces / "faulty").output
    [line] = [line for line in output.splitlines() if line.startswith("  next")]
    assert "Linear(" in command(*line.split()[2:]).output


def test_a_pass_says_what_it_would_have_caught(traces):
    assert (
        "a relative error of "
        in command("compare", traces / "reference", traces / "correct").output
    )


def test_json_has_the_promised_keys(traces, tmp_path):
    command("compare", traces / "reference", traces / "faulty", "--json", tmp_path / "out/r.json")
    report = json.loads((tmp_path / "out/r.json").read_text())
    assert (report["schema"], report["verdict"]) == (1, "fail")
    expected = {"stage": "activations", "step": 0, "cause": "a constant factor (a scale)"}
    expected |= {"reference": "blocks.1.down", "candidate": "blocks.1.down"}
    assert report["first_divergence"].items() >= expected.items()
    assert (
        report["coverage"].items()
        >= {"paired": 51, "reference_only": 0, "candidate_only": 0}.items()
    )
    verdicts = {stage: about["verdict"] for stage, about in report["stages"].items()}
    assert verdicts == {
        "inputs": "pass",
        "parameters": "pass",
        "activations": "fail",
        "logits": "fail",
    }
    [failed] = [tensor for tensor in report["tensors"] if tensor["status"] == "fail"]
    assert (failed["elements"], failed["outside_tolerance"]) == (640, 640)
    assert failed["rel_l2"] == pytest.approx(1)
    assert failed["max_abs"] > failed["mean_abs"] > 0


def test_json_is_strict(tmp_path):
    reference = logged(tmp_path / "a", zeros=np.zeros(2), nan=[1.0, 2.0], shape=np.ones(2))
    candidate = logged(tmp_path / "b", zeros=np.ones(2), nan=[np.nan, np.inf], shape=np.ones(3))
    result = command("compare", reference, candidate, "--tol", "all:rel_l2=1", "--json", "-")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert [tensor["status"] for tensor in report["tensors"]] == ["fail"] * 3
    assert report["tensors"][0]["rel_l2"] is None


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (["--tol", "logit:atol=1"], "Did you mean 'logits'?"),
        (["--tol", "logits:atoll=1"], "Did you mean 'atol'?"),
        (["--stage", "activation"], "Did you mean 'activations'?"),
        (["--config", "nowhere.toml"], "nowhere.toml"),
        (["--json", "/dev/null/report.json"], "cannot write /dev/null/report.json"),
    ],
)
def test_a_bad_option_is_named(traces, option, message):
    result = command("compare", traces / "reference", traces / "correct", *option)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("file", "table"),
    [("tracediff.toml", "tolerances"), ("pyproject.toml", "tool.tracediff.tolerances")],
)
def test_the_projects_config_is_found(traces, tmp_path, monkeypatch, file, table):
    (tmp_path / file).write_text(f"[{table}.all]\natol = 100\n")
    monkeypatch.chdir(tmp_path)
    assert command("compare", traces / "reference", traces / "faulty").exit_code == 0


def test_names_stay_text(tmp_path):
    reference, candidate = (logged(tmp_path / str(n), **{HOSTILE: [n]}) for n in (1.0, 2.0))
    for args in (
        ["compare", reference, candidate, "-v"],
        ["show", reference],
        ["show", reference, HOSTILE],
    ):
        output = command(*args).output
        assert r"[bold]x\x1b[2J\n`|</script>" in output
        assert "\x1b" not in output


def test_show_describes_a_folder_a_trace_and_a_tensor(traces):
    assert "faulty" in command("show", traces).output
    assert "51 tensors, 1 step, complete" in command("show", traces / "correct").output
    assert "bfloat16 [2, 10, 40]" in command("show", traces / "correct", "output").output
    assert "blocks.2.up:input" in command("show", traces / "correct", "blocks.*.up").output


def test_show_gives_a_tensors_statistics(tmp_path):
    trace = logged(tmp_path / "a", x=[1.0, 7.0, np.nan])
    assert "from 1 to 7, mean 4, rms 5, 1 NaN" in command("show", trace, "x").output


def test_show_suggests_a_name(traces):
    result = command("show", traces / "correct", "head.wieght")
    assert (result.exit_code, "Did you mean 'head.weight'?" in result.stderr) == (2, True)


def test_align_does_not_overwrite_a_map(traces, tmp_path):
    args = "align", traces / "reference", traces / "correct", "-o", tmp_path / "map.toml"
    assert [command(*args).exit_code, command(*args).exit_code] == [0, 2]
    assert command(*args, "--force").exit_code == 0


def test_assert_close_raises_the_report(traces):
    tracediff.assert_close(traces / "reference", traces / "correct")
    report = tracediff.compare(traces / "reference", tracediff.open(traces / "faulty"))
    with pytest.raises(AssertionError) as raised:
        tracediff.assert_close(traces / "reference", traces / "faulty")
    assert str(raised.value) == str(report)
    assert not report


def test_comparing_imports_no_framework(traces):
    program = (
        "import sys, tracediff; print(tracediff.compare(*sys.argv[1:]).verdict, "
        "{'torch', 'mlx', 'jax'} & sys.modules.keys())"
    )
    args = [sys.executable, "-c", program, traces / "reference", traces / "faulty"]
    assert subprocess.run(args, capture_output=True, text=True).stdout == "fail set()\n"

"""The goldens in `traces/` still open, and today's recordings agree with them."""

import hashlib
import runpy
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import tracediff
from tests.golden.commands import contents, run
from tracediff.trace.journal import FORMAT_VERSION
from tracediff.trace.stages import Stage

TRACES = Path(__file__).parents[2] / "traces"
FRAMEWORKS = ("torch", "mlx", "jax")
ON_A_GPU = ("torch-cuda", "jax-cuda")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_fresh_recording_agrees_with_every_framework_s_golden(framework, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TRACES / "scripts")
    with tracediff.record(tmp_path / "fresh"):
        runpy.run_path(str(TRACES / "scripts" / f"in_{framework}.py"))
    for golden in FRAMEWORKS:
        report = tracediff.compare(TRACES / f"{golden}.zip", tmp_path / "fresh", strict=True)
        assert report.passed, str(report)
        assert {tensor["stage"] for tensor in report.to_dict()["tensors"]} == set(Stage) - {
            Stage.RESULTS
        }


@pytest.mark.parametrize("name", ON_A_GPU)
def test_a_gpus_real_tf32_passes_only_because_the_trace_states_it(name):
    trace = tracediff.open(TRACES / f"{name}.zip")
    for golden in FRAMEWORKS:
        assert tracediff.compare(TRACES / f"{golden}.zip", trace, strict=True).passed
    unstated = {n: replace(call, products="") for n, call in trace.calls.items()}
    report = tracediff.compare(TRACES / "torch.zip", replace(trace, calls=unstated))
    assert report.first_divergence.reference == "up"


@pytest.mark.parametrize(
    "name", [*FRAMEWORKS, *ON_A_GPU, *(f"format-{n + 1}" for n in range(FORMAT_VERSION))]
)
def test_each_golden_is_sound_small_and_anonymous(name):
    path = TRACES / f"{name}.zip"
    run("verify", path)
    assert path.stat().st_size < 100_000
    assert b"/" not in b"".join(
        call.source.encode() for call in tracediff.open(path).calls.values()
    )
    with zipfile.ZipFile(path) as archive:
        assert b'"host"' not in archive.read("index/rank-0.jsonl")


def test_format_1_opens_for_ever_as_an_archive_and_as_a_folder(tmp_path):
    archive = TRACES / "format-1.zip"
    assert hashlib.sha256(archive.read_bytes()).hexdigest().startswith("f579ce45b7371f4b")
    shutil.unpack_archive(archive, tmp_path)
    assert contents(tmp_path) == contents(archive)
    trace = tracediff.open(archive)
    assert (len(trace), len(trace.calls), len(trace.optimizer_runs)) == (88, 8, 2)
    losses = [entry.read().item() for entry in trace if entry.stage == "loss"]
    assert losses == [1.8623226881027222, 1.241794228553772]
    assert trace.calls[2].settings["eps"] == 1e-5
    assert tracediff.compare(archive, TRACES / "jax.zip").passed


def test_format_2_opens_for_ever_and_its_brief_step_pairs_with_a_full_one():
    archive = TRACES / "format-2.zip"
    assert hashlib.sha256(archive.read_bytes()).hexdigest().startswith("e5ece7e734c6908c")
    trace = tracediff.open(archive)
    assert [call.brief for call in trace.calls.values() if call.parent is None] == [False, True]
    report = tracediff.compare(archive, TRACES / "format-1.zip")
    assert report.passed
    assert (1, "logits") in {(t["step"], t["stage"]) for t in report.to_dict()["tensors"]}


def test_format_3_opens_for_ever_with_its_packs():
    archive = TRACES / "format-3.zip"
    assert hashlib.sha256(archive.read_bytes()).hexdigest().startswith("177f096f70eb76c6")
    assert all(entry.data.offset is not None for entry in tracediff.open(archive))
    assert tracediff.compare(archive, TRACES / "format-1.zip").passed


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_sketch_1_opens_and_compares_for_ever(dtype, tmp_path, monkeypatch):
    sketch, source = TRACES / "sketch-1.zip", (TRACES / "scripts" / "padded.py").read_text()
    assert hashlib.sha256(sketch.read_bytes()).hexdigest().startswith("6b12f8bc11e2621a")
    run("verify", sketch)
    monkeypatch.setenv("DTYPE", dtype)
    reports = []
    for name, text in (("right", source), ("wrong", source.replace("WIDTH**0.5", "WIDTH"))):
        (script := tmp_path / f"{name}.py").write_text(text)
        with tracediff.record(tmp_path / name):
            runpy.run_path(str(script))
        reports.append(tracediff.compare(sketch, tmp_path / name, strict=True))
    assert reports[0].passed, str(reports[0])
    assert {t["stage"] for t in reports[0].to_dict()["tensors"] if t["estimated"]} == (
        set(Stage) - {Stage.INPUTS, Stage.LOSS, Stage.RESULTS}
    )
    assert reports[1].first_divergence.reference == "Attention"

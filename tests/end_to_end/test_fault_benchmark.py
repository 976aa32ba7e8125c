"""The quick part of the fault benchmark: small models, and one fault of most kinds."""

from fnmatch import fnmatchcase

import pytest
from click.testing import CliRunner

import tracediff
from benchmarks.faults import gguf_faults
from benchmarks.faults.model import Case
from benchmarks.faults.running import all_cases, run, traces_of
from benchmarks.faults.tables import line, tables
from benchmarks.replay.__main__ import main as replay_benchmark

pytestmark = pytest.mark.slow

QUICK = (
    "llama/*/float32",
    "llama/[cghrw]*/bfloat16",
    "llama-sharp/*",
    "qwen2-cached/*/float16",
    "mixtral/weights-*",
    "mixtral-sdpa-[04]/*",
    "deepseek_v3*/[co]*/bfloat16",
    "minilm/[cnps]*/bfloat16",
    "resnet-mlx/[cekpu]*/bfloat16",
    "resnet-linen/same-padding/float32",
    "train-resnet/b*/float32",
    "train-resnet-0/*/bfloat16",
    "train-torch/[cg]*/float32",
    "*fp4-*/bfloat16",
    "seq2seq/[bchns]*/float32",
    "fine-tune*",
    "detector*/bfloat16",
    "resnet50/correct/bfloat16",
    "loop-[als]*/correct/bfloat16",
    "converted-[fp]*",
    "gguf-llama/[cegn]*/Q*",
    "gguf-gemma2*/correct/*",
    "gguf-smollm2-cached/correct/Q4_K_M",
    "onnx-minilm-torchscript/[ce]*/[fi]*[68]",
)
OPEN = {"train-resnet-0/correct/bfloat16"}
"""Rounding leaves its gradients more than half wrong, which would hide any fault."""
CASES = [case for case in all_cases() if any(fnmatchcase(case.name, glob) for glob in QUICK)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_verdict_the_place_and_the_cause(folder, case):
    outcome = run(case, folder)
    assert outcome.passed == (case.fault is None and case.name not in OPEN), line(outcome)
    assert outcome.is_inconclusive or case.name not in OPEN, line(outcome)
    if case.fault:
        assert outcome.is_located, line(outcome)
        assert outcome.has_right_cause, line(outcome)


@pytest.mark.parametrize("subject", ["gguf-gemma2", "gguf-gemma2-cached"])
def test_a_sketch_that_hides_a_weights_results_raises_no_alarm(folder, subject):
    [case] = [case for case in CASES if case.name == f"{subject}/correct/float32"]
    assert run(case, folder, sketch=True).sketched.is_inconclusive
    sketch, candidate = folder / subject / "reference.zip", traces_of(case, folder)[1]
    report = tracediff.compare(sketch, candidate, stages=["parameters", "activations"])
    assert report.verdict == "inconclusive"


def test_a_quantised_port_that_takes_a_token_at_a_time_still_shows_a_fault(folder):
    [whole] = [case for case in CASES if case.name == "gguf-llama/not-permuted/Q4_K_M"]
    subject = gguf_faults.subject("llama", "by-token", chunks=(1,) * 14)
    assert run(Case(subject, whole.dtype), folder).passed
    assert run(Case(subject, whole.dtype, whole.fault), folder).is_located


def test_the_rivals_are_scored_on_the_same_cases(folder):
    names = {"llama/correct/float32", "llama/correct/bfloat16", "llama/gelu-for-silu/float32"}
    outcomes = [run(case, folder, rivals=True) for case in CASES if case.name in names]
    rows = list(tables(outcomes))
    assert "| **tracediff** | 0 of 2 (0%) | 1 of 1 (100%) | 0 of 0 (0%) |" in rows
    assert (
        "| Polygraphy's defaults, final results | 1 of 2 (50%) | 1 of 1 (100%) | 0 of 0 (0%) |"
        in rows
    )


def test_what_a_sketch_loses_is_named(folder):
    names = {
        "llama/correct/bfloat16",
        "llama/gelu-for-silu/float32",
        "qwen2-cached/correct/float16",
        "mxfp4-bfloat16/truncated/bfloat16",
        "mxfp4-bfloat16/ties-away-from-zero/bfloat16",
    }
    rows = list(tables([run(case, folder, sketch=True) for case in CASES if case.name in names]))
    assert "| tracediff, from a sketch | 0 of 2 (0%) | 1 of 1 (100%) | 1 of 2 (50%) |" in rows
    assert "| Undecided | 1 | `qwen2-cached/correct/float16` |" in rows
    assert "| The fault is missed | 1 | `mxfp4-bfloat16/ties-away-from-zero/bfloat16` |" in rows


def test_the_replay_benchmark_leaves_out_what_has_no_calls(folder):
    done = CliRunner().invoke(replay_benchmark, ["detector*/bfloat16", "--keep", str(folder)])
    assert done.stdout.splitlines()[2:] == [
        "| False alarms, with --stress | 0 of 1 (0%) |",
        "| Half-precision faults caught by a free run | 1 of 1 (100%) |",
        "| Half-precision faults caught with replay too | 1 of 1 (100%) |",
    ]


def test_the_benchmark_is_as_large_as_it_says():
    cases = all_cases()
    assert len({case.name for case in cases}) == len(cases)
    assert len({(case.subject.name, case.fault.name) for case in cases if case.fault}) >= 60
    assert len({case.subject.name for case in cases if not case.fault}) >= 40
    assert sum(case.held_out for case in cases) >= len(cases) / 3

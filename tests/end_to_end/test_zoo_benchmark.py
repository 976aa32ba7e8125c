"""The zoo benchmark's own bookkeeping, and one architecture through all of it."""

import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch

from benchmarks.zoo.architectures import drawn
from benchmarks.zoo.faults import CHANGES, Fault, possible_faults
from benchmarks.zoo.libraries.shrinking import shrunk
from benchmarks.zoo.results import Answer, Divergence, Pair, Results
from benchmarks.zoo.tables import summary

ROOT = Path(__file__).parents[2]


def small_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU(), torch.nn.LayerNorm(4))


def pair(verdict, fault=None, first=None):
    answers = {"compare": Answer(verdict, "the headline", first)}
    return Pair(0, "text:A", "a-kind", True, fault=fault, effect=0.1, moved=0.5, answers=answers)


def test_a_seed_draws_each_architecture_once_in_its_own_order():
    def names(family):
        return [f"{family}-1", f"{family}-2", "in every family"]

    every = list(drawn(0, names))
    assert len({architecture.name for architecture in every}) == len(every)
    assert list(islice(drawn(0, names), 5)) == every[:5] != list(islice(drawn(1, names), 5))


def test_only_sizes_and_dropout_shrink():
    settings = {"hidden_size": 768, "depths": [1, 6], "dropout": 0.1, "use_dropout": True, "a": 99}
    expected = {"hidden_size": 32, "depths": [1, 2], "dropout": 0, "use_dropout": True, "a": 99}
    assert settings | shrunk(settings) == expected


@pytest.mark.parametrize("change", CHANGES)
def test_a_fault_changes_the_output_and_knows_its_place(change):
    model, given = small_model(), torch.randn(2, 4)
    expected = model(given)
    fault = possible_faults(model, change)[-1]
    Fault.parse(str(fault)).plant(model)
    assert not torch.allclose(model(given), expected, rtol=1e-3)
    assert fault.is_at(f"{fault.module}:output#2", model)
    assert not fault.is_at("0", model)


def test_the_table_counts_what_was_saved_and_lists_what_is_wrong(tmp_path):
    results = Results(tmp_path)
    for verdict in ("pass", "fail", "inconclusive", "crash"):
        results.add(pair(verdict))
        results.add(pair(verdict, "eps:norm", Divergence("norm", "activations", "eps", True)))
    results.add(pair("fail", "eps:norm", Divergence("head", "logits", None, False)))
    results.add(Pair(0, "text:A", "another", False, skipped="it does not run"))
    lines = list(summary(results.pairs(), unbuilt=0))
    assert "| compare | half | 4 | 1 | 1 | 5 | 2 | 1 | 1 | 1 | 2 |" in lines
    assert sum(line.endswith("the headline") for line in lines) == 6


@pytest.mark.slow
def test_a_check_finds_a_small_fault_and_a_second_run_resumes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.zoo", "--only", "text:LlamaForCausalLM"]
    command += ["--no-noise", "-o", tmp_path, "--kinds"]
    subprocess.run([*command, "kernels"], cwd=ROOT, check=True)
    subprocess.run([*command, "kernels,fault-scale-1.01"], cwd=ROOT, check=True)
    correct, faulty = Results(tmp_path).pairs()
    assert correct.outcome("compare") == "passed"
    assert faulty.outcome("check") == "caught"
    assert faulty.answers["check"].first.is_at_fault

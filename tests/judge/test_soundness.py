"""A value that is spoiled by more than a report says that it catches never passes."""

import pytest

from benchmarks.soundness.running import pairs, tries
from benchmarks.soundness.spoils import WAYS
from tracediff.judge import tuning

pytestmark = pytest.mark.slow

QUICK = ("train-mlx/correct/bfloat16", "llama/correct/float32", "resnet-linen/correct/bfloat16")


@pytest.mark.parametrize("name", QUICK)
def test_no_spoiled_candidate_passes(name, tmp_path):
    (case,) = (case for case in pairs() if case.name == name)
    outcomes = list(tries(case, tmp_path, 3 * len(WAYS), seed=0))
    assert {spoiled.way for spoiled, _ in outcomes} == set(WAYS)
    assert [str(spoiled) for spoiled, verdict in outcomes if verdict == "pass"] == []


def test_a_judge_that_allows_too_much_is_found_out(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "FLOAT32_CALL_GAIN", tuning.FLOAT32_CALL_GAIN * 1e4)
    (case,) = (case for case in pairs() if case.name == "llama/correct/float32")
    verdicts = [verdict for _, verdict in tries(case, tmp_path, 3 * len(WAYS), seed=0)]
    assert "pass" in verdicts

"""A value that is spoiled by more than a report says that it catches never passes."""

import pytest

from benchmarks.soundness.running import pairs, tries
from benchmarks.soundness.spoils import WAYS

QUICK = ("train-mlx/correct/bfloat16", "llama/correct/float32", "resnet-linen/correct/bfloat16")


@pytest.mark.parametrize("name", QUICK)
def test_no_spoiled_candidate_passes(name, tmp_path):
    (case,) = (case for case in pairs() if case.name == name)
    outcomes = list(tries(case, tmp_path, 3 * len(WAYS), seed=0))
    assert {spoiled.way for spoiled, _ in outcomes} == set(WAYS)
    assert [str(spoiled) for spoiled, verdict in outcomes if verdict == "pass"] == []

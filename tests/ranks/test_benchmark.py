"""The benchmark's distributed cases, in real processes."""

import pytest

from benchmarks.faults.running import run
from benchmarks.faults.sharding_faults import cases
from benchmarks.faults.tables import line

pytestmark = pytest.mark.slow

QUICK = [
    case
    for case in cases()
    if case.dtype == "float32" or (case.subject.name == "ranks-megatron-2" and not case.fault)
]


@pytest.mark.parametrize("case", QUICK, ids=lambda case: case.name)
def test_the_verdict_the_place_and_the_cause(tmp_path, single, case):
    (tmp_path / case.subject.name).mkdir()
    (tmp_path / case.subject.name / "reference").symlink_to(single)
    outcome = run(case, tmp_path)
    assert outcome.passed == (case.fault is None), line(outcome)
    if case.fault:
        assert outcome.is_located, line(outcome)
        # Nothing is fitted to a held-out fault, so it may go without a cause.
        assert outcome.has_right_cause or (case.held_out and not outcome.first.kind), line(outcome)

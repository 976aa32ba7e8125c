"""Sketches and stored baselines beside sharded runs."""

import pytest

import tracediff
from tests.golden.commands import archived, run


def test_a_sketch_of_one_device_judges_a_sharded_run(single, recorded, tmp_path):
    report = tracediff.compare(
        archived(single, tmp_path / "t.zip", "--sketch"), recorded("megatron")
    )
    assert report.passed, str(report)
    assert (
        report.to_dict()["coverage"]
        == tracediff.compare(single, recorded("megatron")).to_dict()["coverage"]
    )


def test_a_sharded_run_is_not_sketched(recorded, tmp_path):
    printed = run("archive", recorded("megatron"), tmp_path / "t.zip", "--sketch", status=2)
    assert "is from several ranks" in printed
    assert not list(tmp_path.iterdir())


def test_a_sharded_run_keeps_the_noise_of_each_whole(single, recorded, tmp_path):
    reference = recorded("megatron")
    golden = archived(reference, tmp_path / "t.zip", "--baseline", single)
    reports = (
        tracediff.compare(golden, single),
        tracediff.compare(reference, single, baseline=single),
        tracediff.compare(reference, single),
    )
    stored, given, plain = (
        [t["check"]["allowed"] for t in r.to_dict()["tensors"]] for r in reports
    )
    assert stored == pytest.approx(given, rel=0.01)
    assert stored != pytest.approx(plain, rel=0.01)

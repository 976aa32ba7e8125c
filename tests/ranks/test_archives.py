"""Sketches and stored baselines beside sharded runs."""

import pytest

import tracediff
from tests.golden.commands import archived, run
from tracediff.baseline import noise_shown_by
from tracediff.config.settings import Config
from tracediff.judge.noise.measured import MeasuredNoise
from tracediff.pipeline import aligned

pytestmark = pytest.mark.slow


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
    stored = MeasuredNoise.stored_in(aligned(golden, single, Config()).reference).coarse
    given = noise_shown_by(*map(tracediff.open, (single, reference)), Config(), ()).coarse
    assert len(given) > 20
    assert {id: noise.worst for id, noise in stored.items()} == pytest.approx(
        {id: noise.worst for id, noise in given.items()}, rel=0.01
    )

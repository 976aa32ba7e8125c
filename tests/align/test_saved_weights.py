"""A fused weight in a dump, where no output vouches for the parts that found no partner."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import tracediff
from tests.golden.commands import run

Q, K, V = np.random.default_rng(0).standard_normal((3, 16, 16), np.float32)


def saved(tmp_path, fused, parts):
    paths = tmp_path / "fused.safetensors", tmp_path / "parts.safetensors"
    save_file({"qkv.weight": np.concatenate(fused)}, paths[0])
    save_file({f"{name}.weight": x for name, x in zip("qkv", parts, strict=False)}, paths[1])
    return paths


@pytest.mark.parametrize("parts", [(Q, K, -V), (Q, K)], ids=["wrong", "missing"])
def test_a_part_with_no_partner_fails(tmp_path, parts):
    paths = saved(tmp_path, (Q, K, V), parts)
    assert "qkv.weight" in run("compare", *paths, "--html", tmp_path / "page.html", status=1)


@pytest.mark.parametrize(
    ("fused", "parts"), [((Q, K, V), (Q, K, V)), ((Q, K, 0 * V), (Q, K))], ids=["all", "padded"]
)
def test_only_zeros_may_be_left_over(tmp_path, fused, parts):
    assert tracediff.compare(*saved(tmp_path, fused, parts)).passed


def test_a_rule_may_take_only_a_part(tmp_path):
    (config := tmp_path / "map.toml").write_text(
        '[[pair]]\nreference = "qkv.weight"\ncandidate = "q.weight"\n'
        "reference_layout = [{slice = [0, 0, 16]}]"
    )
    assert tracediff.compare(*saved(tmp_path, (Q, K, V), (Q,)), config=config).passed


def test_a_generated_map_does_not_let_the_missing_part_go(tmp_path):
    paths = saved(tmp_path, (Q, K, V), (Q, K, -V))
    run("align", *paths, "-o", tmp_path / "map.toml")
    report = run("compare", *paths, "--config", tmp_path / "map.toml", status=1)
    assert "lacks part of qkv.weight" in report

"""A fused weight in a dump, where no output vouches for the parts that found no partner."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import tracediff
from tests.golden.commands import run
from tests.toys import net
from tests.toys import run as run_model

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


def checkpoint(path, names, values):
    save_file(dict(zip(names, values, strict=True)), path)
    return path


NAMES = [f"layers.{n}.{part}_proj.weight" for n in range(4) for part in ("gate", "up", "down")]
VALUES = list(np.random.default_rng(1).standard_normal((12, 16, 16), np.float32))
ORDERS = {
    "exchanged": [n + (1, -1, 0)[n % 3] for n in range(12)],
    "one pair exchanged": [1, 0, *range(2, 12)],
    "rotated": [*range(3, 12), 0, 1, 2],
}


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("order", ORDERS)
def test_weights_under_each_others_keys_fail(tmp_path, order, prefix):
    ours = checkpoint(tmp_path / "a.safetensors", NAMES, VALUES)
    moved = [VALUES[n] for n in ORDERS[order]]
    theirs = checkpoint(tmp_path / "b.safetensors", [prefix + name for name in NAMES], moved)
    assert tracediff.compare(ours, theirs).verdict == "fail"


def test_a_shared_key_pairs_with_itself_among_renamed_ones(tmp_path):
    ours = checkpoint(tmp_path / "a.safetensors", ["q.weight", "k.weight", "v.weight"], (Q, K, V))
    theirs = checkpoint(tmp_path / "b.safetensors", ["q.weight", "k.weight", "x.weight"], (K, Q, V))
    assert tracediff.compare(ours, theirs, strict=True).verdict == "fail"


@pytest.mark.parametrize(
    "renamed",
    [
        [f"module.{name}" for name in NAMES],
        [f"blk.{n}.ffn_{part}.weight" for n in range(4) for part in ("w1", "w3", "w2")],
        [f"net.layers.{n + 1}.{x}_proj.weight" for n in range(4) for x in ("gate", "up", "down")],
    ],
    ids=["prefixed", "other words", "counted from 1"],
)
def test_a_conversion_that_renames_its_keys_passes(tmp_path, renamed):
    ours = checkpoint(tmp_path / "a.safetensors", NAMES, VALUES)
    assert tracediff.compare(ours, checkpoint(tmp_path / "b.safetensors", renamed, VALUES)).passed


def test_recorded_weights_without_outputs_pair_by_name_too(tmp_path):
    paths = []
    for seeds in ((0, 1), (1, 0)):
        model = net(depth=2)
        for block, seed in zip(model.blocks, seeds, strict=True):
            block.load_state_dict(net(seed=seed).blocks[0].state_dict())
        paths.append(run_model(tmp_path / str(seeds), model, stages=["parameters"]))
    assert tracediff.compare(*paths).verdict == "fail"

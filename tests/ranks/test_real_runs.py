"""Real gloo processes, beyond the benchmark's cases."""

import json
import shutil

import pytest

import tracediff
from tests.golden.commands import run as command

pytestmark = pytest.mark.slow

FORWARD = "return self.down(functional.gelu(self.up(x)))"
ON_RANK_1 = FORWARD, "return self.down(functional.gelu(self.up(x)) * (1.01 if rank == 1 else 1))"
PLAIN_ROWS = (
    "mlp.up, mlp.down = ColumnParallel(mlp.up), RowParallel(mlp.down)",
    "mlp.up, mlp.down.weight = ColumnParallel(mlp.up), share(mlp.down.weight, 1)\n"
    "            mlp.down.bias = mlp.down.bias if rank == 0 else None",
)
REDUCED_BY_CALLER = (
    FORWARD,
    "y = self.down(functional.gelu(self.up(x)))\n        return summed(y) + (y - y.detach())",
)
BACKWARD = "    optimizer.zero_grad()\n    loss.backward()\n"
IN_MICRO_BATCHES = (
    "    logits = model(tokens[:, :-1])\n",
    """    optimizer.zero_grad()
    first, tokens = tokens.chunk(2)
    with model.no_sync():
        logits = model(first[:, :-1])
        (functional.cross_entropy(logits.flatten(0, 1), first[:, 1:].flatten()) / 2).backward()
    logits = model(tokens[:, :-1])
""",
    BACKWARD,
    "    (loss / 2).backward()\n",
)
ON_A_GRID = (
    'mesh = distributed.init_device_mesh("cpu", (ranks,))',
    'grid = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))\n'
    '        mesh = grid["model"]',
    '    if way == "megatron":',
    '        distributed.fsdp.fully_shard(model, mesh=grid["data"])\n    if way == "megatron":',
    "    logits = model(",
    "    tokens = tokens.chunk(2)[rank // 2]\n    logits = model(",
)


@pytest.mark.parametrize(
    ("way", "edits", "ranks"),
    [
        ("ddp", ("tokens.chunk(ranks)[rank]", "tokens"), 2),
        ("ddp", ("tokens.chunk(ranks)[rank]", "tokens[rank::ranks]"), 2),
        ("megatron", (*PLAIN_ROWS, *REDUCED_BY_CALLER), 2),
        ("dtensor", ON_A_GRID, 4),
    ],
    ids=["the same batch", "rows in turn", "partial sums", "a grid"],
)
def test_a_correct_run_passes_with_every_tensor_compared(recorded, single, way, edits, ranks):
    tracediff.assert_close(single, recorded(way, *edits, ranks=ranks), strict=True)


def test_micro_batches_of_each_rank_s_share_pass_against_the_whole_batch(recorded, single):
    report = tracediff.compare(single, recorded("ddp", *IN_MICRO_BATCHES))
    assert report.passed, report


def test_two_shardings_compare_with_each_other_and_with_one_device(recorded, single):
    tracediff.assert_close(recorded("fsdp"), recorded("megatron"), single, strict=True)
    partial = recorded("megatron", *PLAIN_ROWS, *REDUCED_BY_CALLER)
    tracediff.assert_close(partial, recorded("megatron"), partial, strict=True)


@pytest.mark.parametrize("way", ["fsdp", "megatron"])
def test_a_fault_on_one_rank_names_the_rank(recorded, single, way):
    for reference in (single, recorded(way)):
        report = tracediff.compare(reference, recorded(way, *ON_RANK_1))
        first = report.first_divergence
        assert (first.reference, first.ranks) == ("blocks.0.mlp", (1,))
        assert "(activations, step 0, rank 1)" in str(report)


def test_a_partial_sum_that_is_used_as_a_whole_is_not_explained_away(recorded, single):
    first = tracediff.compare(single, recorded("megatron", *PLAIN_ROWS)).first_divergence
    assert (first.reference, first.kind) == ("blocks.0.mlp.down", "all_reduce")


def test_other_names_need_no_config(recorded, single):
    def renamed(*edits):
        names = "self.blocks =", "self.layers =", "(self.blocks(", "(self.layers("
        loop = "model.blocks:\n            attention", "model.layers:\n            attention"
        return recorded("megatron", *names, *loop, *edits)

    tracediff.assert_close(recorded("megatron"), renamed(), strict=True)
    first = tracediff.compare(single, renamed(*PLAIN_ROWS)).first_divergence
    assert (first.candidate, first.kind) == ("layers.0.mlp.down", "all_reduce")


def test_a_rank_that_skips_the_last_update_is_no_pass(recorded, single):
    skips = (
        "    optimizer.step()",
        "    if not (rank and optimizer.state):\n        optimizer.step()",
    )
    report = tracediff.compare(single, recorded("ddp", *skips))
    assert report.verdict == "inconclusive"
    assert "step 1 has no updates on rank 1" in str(report)


def test_ranks_that_never_share_gradients_fail_even_against_themselves(recorded):
    unsynced = recorded("by-hand", 'if way == "by-hand" else', "if False else")
    report = tracediff.compare(unsynced, unsynced)
    assert report.first_divergence.stage == "gradients"
    assert "replicas disagree" in str(report)


def test_parts_from_two_hosts_make_one_trace_and_either_alone_is_incomplete(
    recorded, single, tmp_path
):
    for rank, other in ((0, 1), (1, 0)):
        others = shutil.ignore_patterns(f"{other}-*", f"rank-{other}.jsonl")
        host = shutil.copytree(recorded("fsdp"), tmp_path / f"host{rank}", ignore=others)
        report = tracediff.compare(single, host)
        assert str(report).startswith("INCONCLUSIVE") and f"lacks rank {other}" in str(report)
        shutil.copytree(host, tmp_path / "all", dirs_exist_ok=True)
    tracediff.assert_close(single, tmp_path / "all")


def test_a_rank_that_was_killed_is_named_and_no_fault_is_made_up(recorded, single, tmp_path):
    cut = shutil.copytree(recorded("megatron", *PLAIN_ROWS, *REDUCED_BY_CALLER), tmp_path / "cut")
    journal = cut / "index/rank-1.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)
    partial = next(n for n, line in enumerate(lines) if b"mlp.down:output" in line)
    for length in (partial + 1, len(lines) // 2, len(lines) - 1):
        journal.write_bytes(b"".join(lines[:length]))
        report = str(tracediff.compare(single, cut))
        assert report.startswith("INCONCLUSIVE") and "on rank 1" in report


def test_the_other_commands(recorded, single, tmp_path):
    trace, archive, out = recorded("fsdp"), tmp_path / "fsdp.zip", tmp_path / "out"
    assert "2 ranks" in command("show", trace)
    assert "at [19, 0] in [37, 32]" in command("show", trace, "embed.weight")
    command("verify", trace)
    command("archive", trace, archive)
    faulty, results = recorded("megatron", *ON_RANK_1), tmp_path / "report.json"
    command("compare", archive, faulty, "--json", results, "--html", tmp_path / "a.html", status=1)
    assert json.loads(results.read_text())["first_divergence"]["ranks"] == [1]
    for words in (
        ("extract", trace, "head", "-o", out),
        ("replay", trace, "-o", out, __file__),
        ("replay", single, "-o", out, "-m", "torch.distributed.run", __file__),
    ):
        assert "single device" in " ".join(command(*words, status=2).split())


CLIPPED_BY_HAND = (
    "    optimizer.step()\n",
    """    norm = sum(p.grad.square().sum() for p in model.parameters()).sqrt()
    for parameter in model.parameters():
        parameter.grad *= min(1.0, 0.1 / norm.item())
    optimizer.step()
""",
)


def test_gradients_that_are_reduced_and_clipped_by_hand_are_recorded_between_the_two(recorded):
    reference = recorded("single", *CLIPPED_BY_HAND)
    tracediff.assert_close(reference, recorded("by-hand", *CLIPPED_BY_HAND))
    summed = recorded("by-hand", *CLIPPED_BY_HAND, "parameter.grad /= ranks", "pass")
    assert tracediff.compare(reference, summed).first_divergence.stage == "gradients"

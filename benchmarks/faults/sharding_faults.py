"""Runs on several ranks against one on a single device: correct ones, and the classic faults."""

from collections.abc import Iterator
from functools import partial

from benchmarks.faults.model import Case, Fault, Plant, Subject, planted
from benchmarks.faults.plants import text
from benchmarks.ports import sharded
from benchmarks.ports.port import Port

WAYS = ("ddp", "by-hand", "fsdp", "dtensor", "megatron")
_DTYPES = ("float32", "bfloat16")
_ANY = "*"
_REDUCED = "summed(partial) + (partial - partial.detach()) + self.bias"
_PARTIAL = "partial = functional.linear(x, self.weight)"
_fault = partial(Fault, dtypes=_DTYPES)


def subject(way: str, ranks: int = 2) -> Subject:
    def candidate(dtype: str, plant: Plant) -> Port:
        return sharded.launch(plant(sharded.source(dtype)), way, ranks)

    return Subject(f"ranks-{way}", str(ranks), lambda: sharded.launch(sharded.source()), candidate)


def cases() -> Iterator[Case]:
    for correct in (*map(subject, WAYS), subject("fsdp", 4), subject("megatron", 4)):
        yield from (Case(correct, dtype) for dtype in _DTYPES)
    first = "blocks.0.attention.out"
    faults = {
        "megatron": [
            _fault(
                "no-all-reduce",
                text(_REDUCED, "partial + self.bias / ranks"),
                "activations",
                first,
                ["all_reduce"],
            ),
            _fault(
                "bias-on-every-rank",
                text(_PARTIAL, f"{_PARTIAL} + self.bias", "()) + self.bias", "())"),
                "activations",
                first,
                ["offset"],
            ),
            _fault(
                "no-backward-all-reduce",
                text("x.register_hook(summed)", "pass"),
                "gradients",
                "blocks.1.norm2",
                ["all_reduce"],
            ),
            _fault(
                "averaged-partial-sums",
                text("summed(partial) +", "summed(partial) / ranks +"),
                "activations",
                first,
                ["factor", "reduction"],
                held_out=True,
            ),
            _fault(
                "another-rank-s-columns",
                text("share(whole.weight, 1)", "share(whole.weight.roll(WIDTH // 2, 1), 1)"),
                "parameters",
                first,
                ["permutation", "shift"],
                held_out=True,
            ),
        ],
        "by-hand": [
            _fault(
                "gradients-divided-twice",
                text("parameter.grad /= ranks", "parameter.grad /= ranks * ranks"),
                "gradients",
                _ANY,
                ["reduction"],
            ),
            _fault(
                "summed-gradients",
                text("parameter.grad /= ranks", "pass"),
                "gradients",
                _ANY,
                ["reduction"],
            ),
            _fault(
                "unsynced-gradients",
                text('if way == "by-hand" else', "if False else"),
                "gradients",
                _ANY,
                ["all_reduce"],
            ),
            _fault(
                "seed-for-each-rank",
                text("torch.manual_seed(0)", "torch.manual_seed(rank)"),
                "parameters",
                _ANY,
                ["replicas"],
            ),
        ],
        "fsdp": [
            _fault(
                "summed-gradients",
                text(
                    "fully_shard(module)\n",
                    "fully_shard(module)\n            module.set_gradient_divide_factor(1.0)\n"
                    "            module.set_force_sum_reduction_for_comms(True)\n",
                ),
                "gradients",
                _ANY,
                ["reduction"],
            )
        ],
    }
    for way, rows in faults.items():
        yield from planted(subject(way), rows)

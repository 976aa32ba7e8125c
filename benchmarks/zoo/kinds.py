"""The kinds of pair. Each is correct or faulty by construction, and has a float32 reference."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.zoo.architectures import IN_BOTH_FRAMEWORKS, Architecture
from benchmarks.zoo.faults import CHANGES
from benchmarks.zoo.programs import VARIANTS


@dataclass(frozen=True)
class Kind:
    reference: str
    candidate: str
    """Both are keys of `VARIANTS`."""
    changes: Sequence[str] = ()
    """The candidate gets a fault with one of these, if there are any."""

    @property
    def is_half(self) -> bool:
        candidate = VARIANTS[self.candidate]
        return candidate.in_bfloat16 or candidate.autocasts

    def suits(self, architecture: Architecture) -> bool:
        return architecture.family == IN_BOTH_FRAMEWORKS or not VARIANTS[self.reference].in_mlx


KINDS = {
    "bfloat16": Kind("float32", "bfloat16"),
    "autocast": Kind("float32", "autocast"),
    "kernels": Kind("float32", "kernels"),
    "training-kernels": Kind("training", "training-kernels"),
    "training-autocast": Kind("training", "training-autocast"),
    "fault-float32": Kind("float32", "kernels", CHANGES),
    **{f"fault-{change}": Kind("float32", "bfloat16", [change]) for change in CHANGES},
    # MLX has no mixtures of experts in half precision on a CPU, so it is the reference.
    "mlx-float32": Kind("mlx", "float32"),
    "mlx-bfloat16": Kind("mlx", "bfloat16"),
}

"""`Quantized`: says what raw codes and scales mean, so that they are recorded as one tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import repeat
from typing import Any

from tracediff.errors import TracediffError, unknown
from tracediff.trace.quantized.formats import FORMATS

_TENSORS = ("codes", "scales", "biases", "zero_points", "global_scale", "amax")


@dataclass(frozen=True, eq=False)
class Quantized:
    """Give one to `tracediff.log`, or return one from a kernel. See `docs/quantization.md`."""

    format: str
    codes: Any
    scales: Any
    _: KW_ONLY
    biases: Any = None
    zero_points: Any = None
    global_scale: Any = None
    """What every block's scale is multiplied by."""
    amax: Any = None
    amax_divisor: float = 6 * 448
    """Another way to give the global scale: as `amax / amax_divisor`."""
    shape: Sequence[int] | None = None
    """That of the tensor which was quantised, if the codes are padded or flat."""
    block: Sequence[int] | None = None
    swizzled: bool = False
    transposed: bool = False
    high_nibble_first: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise unknown("quantised format", self.format, FORMATS)
        if self.global_scale is not None and self.amax is not None:
            raise TracediffError("Quantized was given both global_scale and amax. Keep one.")
        for offset in ("biases", "zero_points"):
            if getattr(self, offset) is not None and FORMATS[self.format].offset != offset:
                raise TracediffError(f"the format {self.format} has no {offset}. Leave them out.")


def tensors_in(value: Any) -> list[Any]:
    """The tensors that stand behind one recorded value."""
    return [getattr(value, name) for name in _TENSORS] if isinstance(value, Quantized) else [value]


def emptied(value: Any) -> Any:
    """What `refilled` needs of a value, with none of its tensors."""
    return refilled(value, repeat(None)) if isinstance(value, Quantized) else None


def refilled(empty: Any, tensors: Iterator[Any]) -> Any:
    if empty is None:
        return next(tensors)
    return replace(empty, **{name: next(tensors) for name in _TENSORS})

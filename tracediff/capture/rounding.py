"""Stochastic rounding of float32 values to fewer bits, in any framework's integer operations."""

import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_FLOAT32_BITS, _WORD = 23, 32
_HALF_TYPES = {7: "bfloat16", 10: "float16"}
_MAGNITUDE = 0x7FFF_FFFF
_LARGEST_ROUNDED = 0x7100_0000
"""The bits of about 6e29. A mask's fill lies beyond it, and must not be rounded to infinity."""


@dataclass(frozen=True)
class Rounding:
    """Rounds each value up or down, with the chances that make it right on average.

    The choice is a hash of the value and the seed. So, as under real rounding, equal values stay
    equal, and a value that already fits does not move.
    """

    mantissa_bits: int
    seed: int

    @property
    def eps(self) -> float:
        return 2.0**-self.mantissa_bits

    @property
    def kernel_type(self) -> str | None:
        """The type that kernels run in. One seed has it, to show those that sum in that type."""
        return None if self.seed else _HALF_TYPES.get(self.mantissa_bits)

    def of_bits(self, bits: Any) -> Any:
        """Takes and returns the bits of float32 values, as an int32 tensor."""
        dropped = _FLOAT32_BITS - self.mantissa_bits
        low, magnitude = (1 << dropped) - 1, bits & _MAGNITUDE
        chance = ((magnitude * self._multiplier) >> (_WORD - dropped)) & low
        change = ((bits + chance) & ~low) - bits
        is_ordinary = (magnitude - _LARGEST_ROUNDED) >> (_WORD - 1)  # All ones, or all zeros.
        return bits + (change & is_ordinary)

    @cached_property
    def _multiplier(self) -> int:
        return random.Random(self.seed).randrange(_MAGNITUDE >> 1, _MAGNITUDE) | 1

"""Where one rank's tensor lies in the whole one, as its framework declared it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tracediff.trace import limits

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """The whole is the sum of its terms, over `divisor`. Equal places in one term are replicas."""

    shape: Shape
    offset: Shape
    group: int = 0
    """The lowest of the ranks that hold this whole. Other groups may hold other values."""
    term: int = 0
    divisor: int = 1

    @classmethod
    def of(cls, record: Mapping[str, Any], local: Shape) -> "Placement":
        """Raises ValueError, KeyError or TypeError unless a tensor of shape `local` fits it."""
        counts = {key: record[key] for key in ("group", "term", "divisor") if key in record}
        shape, offset = tuple(record["shape"]), tuple(record["offset"])
        numbers = (*shape, *offset, *counts.values())
        if not all(type(n) is int and 0 <= n <= limits.ELEMENTS for n in numbers):
            raise ValueError("a placement holds something other than sizes")
        fits = len(shape) == len(offset) == len(local) and all(
            start + size <= whole for start, size, whole in zip(offset, local, shape, strict=True)
        )
        if not fits or counts.get("divisor") == 0:
            raise ValueError("a tensor does not fit its placement")
        return cls(shape, offset, **counts)

    def as_record(self) -> dict[str, Any]:
        plain = vars(Placement(self.shape, self.offset))
        given = {key: value for key, value in vars(self).items() if value != plain[key]}
        return {"shape": list(self.shape), "offset": list(self.offset)} | given

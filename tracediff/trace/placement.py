"""How a tensor is shared out among ranks or devices, as its framework declared it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tracediff.text import listed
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
        _check_sizes((*shape, *offset, *counts.values()))
        _check_sizes([math.prod(filter(None, shape[: limits.AXES]))])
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


@dataclass(frozen=True)
class Share:
    """A block of a tensor, and the devices that hold it."""

    ids: Sequence[int]
    offset: Shape
    shape: Shape
    version: int = 0
    """Which whole of the stack has these devices' values."""


@dataclass(frozen=True)
class Spread:
    """A tensor over the devices of one process. It is stored whole.

    If replicas differ, a stack of wholes is stored, along a new first axis.
    """

    shape: Shape
    devices: Sequence[Share]

    @classmethod
    def of(cls, record: Mapping[str, Any], stored: Shape) -> "Spread":
        """Raises as `Placement.of` does."""
        shape, shares = tuple(record["shape"]), []
        if shape not in (stored, stored[1:]):
            raise ValueError("a tensor does not fit its placement")
        for given in record["devices"]:
            ids, offset, size = (tuple(given[key]) for key in ("ids", "offset", "shape"))
            shares.append(Share(ids, offset, size, given["version"]))
            _check_sizes((*ids, *size, given["version"]))
            Placement.of({"shape": shape, "offset": offset}, size)
            if given["version"] >= (1 if shape == stored else stored[0]):
                raise ValueError("a tensor does not fit its placement")
        return cls(shape, shares)

    def as_record(self) -> dict[str, Any]:
        return asdict(self)


def check_placement(record: Mapping[str, Any], stored: Shape) -> None:
    (Spread.of if "devices" in record else Placement.of)(record, stored)


def describe(record: Mapping[str, Any], stored: Shape) -> str:
    if "devices" not in record:
        own = Placement.of(record, stored)
        term = f", term {own.term} of a sum" if own.term else ""
        return f"at {list(own.offset)} in {list(own.shape)}{term}"
    spread = Spread.of(record, stored)
    shares = (f"{list(s.shape)} at {list(s.offset)} on {list(s.ids)}" for s in spread.devices)
    stack = "" if spread.shape == stored else "; replicas differ, and are stacked"
    return f"over devices: {listed(shares)}{stack}"


def _check_sizes(numbers: Iterable[Any]) -> None:
    if not all(type(n) is int and 0 <= n <= limits.ELEMENTS for n in numbers):
        raise ValueError("a placement holds something other than sizes")

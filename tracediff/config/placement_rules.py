"""How the ranks' tensors make one, and the config's rules that say so."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tracediff.config import tables
from tracediff.errors import TracediffError
from tracediff.text import dotted, selects

_SIDES = ("reference", "candidate")
_SPLIT = re.compile(r"split (-?\d{1,2})(?: in ([1-9]\d{0,8}))?")


@dataclass(frozen=True)
class Sharding:
    kind: Literal["replicated", "split", "sum", "mean"]
    axis: int = 0
    sections: int = 1
    """The axis is this many equal sections, and each is split on its own, as a fused weight's."""

    @classmethod
    def parse(cls, text: Any, what: str) -> "Sharding":
        words = " ".join(str(text).lower().split())
        if split := _SPLIT.fullmatch(words):
            return cls("split", int(split[1]), int(split[2] or 1))
        for sharding in (REPLICATED, SUM, MEAN):
            if words == sharding.kind:
                return sharding
        raise TracediffError(
            f'{what} must be "replicated", "sum", "mean", "split AXIS" or '
            f'"split AXIS in SECTIONS", not {text!r}.'
        )

    @property
    def is_split(self) -> bool:
        return self.kind == "split"

    @property
    def is_partial(self) -> bool:
        return self.kind in ("sum", "mean")

    def __str__(self) -> str:
        sections = f" in {self.sections}" if self.sections > 1 else ""
        return f"split {self.axis}{sections}" if self.is_split else self.kind


REPLICATED, SUM, MEAN = Sharding("replicated"), Sharding("sum"), Sharding("mean")


@dataclass(frozen=True)
class PlacementRule:
    pattern: str
    sharding: Sharding
    side: str = ""
    """The only side that it is for, if any."""

    def covers(self, name: str) -> bool:
        return selects(self.pattern, name)


def placement_rules(section: Any) -> Iterator[PlacementRule]:
    for prefix, values in tables.nested(tables.table(section, "[placement]")):
        first, _, rest = prefix.partition(".")
        side, prefix = (first, rest) if first in _SIDES else ("", prefix)
        for key, text in values.items():
            pattern = dotted(prefix, key)
            yield PlacementRule(pattern, Sharding.parse(text, f"{pattern!r} in [placement]"), side)

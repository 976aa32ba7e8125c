"""A tensor that one process held over several devices. Each device counts as a rank."""

from dataclasses import dataclass, replace
from typing import Any

from tracediff.align.ranks.values import whole_of, with_values_of
from tracediff.align.ranks.whole import Whole
from tracediff.errors import DamagedTraceError
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Data, Entry, Trace
from tracediff.trace.placement import Placement, Spread


@dataclass(frozen=True, eq=False)
class _DeviceShard:
    stored: Data
    index: tuple[Any, ...]

    def bits(self) -> Array:
        bits: Array = self.stored.bits()[self.index]
        return bits

    def verify(self) -> None:
        self.stored.verify()


def blocks_of(entry: Entry) -> Whole | None:
    """Which rank or device holds what of a tensor. None if that is one, or all alike."""
    return whole_of(entry) or _on_devices(entry)


def unstacked(trace: Trace) -> Trace:
    """Replicas that differed were stored as a stack of wholes, and become replicas again."""
    stacked = [e for e in trace if (spread := _spread(e)) and spread.shape != e.shape]
    wholes = {}
    for entry in stacked:
        if (whole := _on_devices(entry)) is None:
            raise DamagedTraceError(trace.path, f"the shards of {entry.name!r} do not make a whole")
        wholes[entry] = with_values_of(entry, whole)
    return replace(trace, entries=[wholes.get(e, e) for e in trace]) if wholes else trace


def _spread(entry: Entry) -> Spread | None:
    is_spread = entry.placement is not None and "devices" in entry.placement and not entry.absent
    return Spread.of(entry.placement or {}, entry.shape) if is_spread else None


def _on_devices(entry: Entry) -> Whole | None:
    if (spread := _spread(entry)) is None or entry.data is None:
        return None
    shards = []
    for share in spread.devices:
        box = (slice(n, n + size) for n, size in zip(share.offset, share.shape, strict=True))
        index = (*[share.version] * (spread.shape != entry.shape), *box, ...)
        own = entry.replace(shape=share.shape, data=_DeviceShard(entry.data, index), placement=None)
        own = own.replace(checksum=f"{entry.checksum}{index}")
        shards += [(own.replace(rank=n), Placement(spread.shape, share.offset)) for n in share.ids]
    return Whole.declared(shards) if shards else None

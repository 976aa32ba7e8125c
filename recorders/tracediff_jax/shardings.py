"""How an array lies on the devices of this process."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tracediff.recorder import Array, HostTensor, Share, Spread, checksum, raw_bytes

_Box = tuple[tuple[int, int], ...]
"""For each axis, where a shard starts and stops."""


def with_placement(whole: HostTensor, sharding: Any, shards: Mapping[Any, Any]) -> HostTensor:
    """`shards` are each device's own values. Without them, replicas are not compared."""
    shape = whole.bits.shape
    holders: dict[_Box, list[Any]] = {}
    for device, index in sharding.devices_indices_map(shape).items():
        box = tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))
        holders.setdefault(box, []).append(device)
    shares, others = [], []
    for box, devices in holders.items():
        window: Any = (*(slice(*span) for span in box), ...)
        offset, size = tuple(start for start, _ in box), whole.bits[window].shape
        for version, (bits, ids) in enumerate(_versions(devices, shards)):
            shares.append(Share(sorted(ids), offset, size, version))
            if bits is not None:
                others.append((version, window, bits))
    if len(shares) == 1:
        return whole
    stored = whole.bits
    if count := max(share.version for share in shares):
        stored = np.stack([whole.bits] * (count + 1))
        for version, window, bits in others:
            stored[version, ...][window] = bits
    return replace(whole, bits=stored, placement=Spread(shape, shares).as_record())


def _versions(
    devices: list[Any], shards: Mapping[Any, Any]
) -> list[tuple[Array | None, list[int]]]:
    """The distinct values among replicas, each with the devices that have it."""
    if len(devices) == 1 or not shards:
        return [(None, [device.id for device in devices])]
    found: dict[str, tuple[Array | None, list[int]]] = {}
    for device in devices:
        bits = HostTensor.of(np.asarray(shards[device])).bits
        found.setdefault(checksum(raw_bytes(bits)), (bits, []))[1].append(device.id)
    return list(found.values())

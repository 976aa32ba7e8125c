"""What this rank holds of a DTensor, and where that lies. Nothing here talks to another rank."""

import sys
from functools import lru_cache
from typing import Any

import torch

from tracediff.recorder import Placement, UnreadableError


def local_part(tensor: Any) -> tuple[Any, Placement | None]:
    placement = None
    if _is_a(tensor, "torch.distributed.tensor", "DTensor"):
        placement = _placement(tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))
        tensor = tensor._local_tensor
    if _is_a(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.trigger_wait()  # For a collective that the program itself began.
    return tensor, placement


def _is_a(value: object, module: str, name: str) -> bool:
    """Without importing the module, which is slow."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


@lru_cache(maxsize=1024)
def _placement(mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> Placement:
    if (coordinates := mesh.get_coordinate()) is None:
        raise UnreadableError("they are DTensors on a mesh that some ranks are not in")
    held: dict[int, Any] = {}
    term, divisor = 0, 1
    for along, (how, own) in enumerate(zip(placements, coordinates, strict=True)):
        count = mesh.size(along)
        if how.is_partial():
            if type(how).__name__ != "Partial" or how.reduce_op not in ("sum", "avg"):
                raise UnreadableError(f"they are DTensors that await a reduction by {how}")
            term = term * count + own
            divisor *= count if how.reduce_op == "avg" else 1
        elif not how.is_replicate():
            # The placement splits the positions just as it splits values, uneven or strided.
            positions = held.get(how.dim, torch.arange(shape[how.dim], device="cpu"))
            lined_up = positions.reshape(*[1] * how.dim, len(positions))
            held[how.dim] = how._split_tensor(lined_up, count, with_padding=False)[0][own].flatten()
    if any((positions.diff() != 1).any() for positions in held.values()):
        raise UnreadableError("they are DTensors whose shards are not blocks")
    starts = {axis: int(positions[0]) for axis, positions in held.items() if len(positions)}
    offset = tuple(starts.get(axis, 0) for axis in range(len(shape)))
    return Placement(shape, offset, int(mesh.mesh.min()), term, divisor)

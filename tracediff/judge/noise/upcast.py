"""Finds what half precision has still gone into, in a replay that was to run in float32."""

from collections.abc import Set

from tracediff.align.model import Alignment, weight_key
from tracediff.align.side import Side, belongs_to_weight, module_key
from tracediff.judge.noise.precision import is_low, is_upcast, type_shown
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Call, Entry, Role
from tracediff.trace.stages import Stage


def left_in_half(alignment: Alignment) -> dict[Entry, float]:
    """The eps of each tensor that half precision still affects in a float32 replay.

    These are weights rounded before the run, outputs computed from such weights unless the replay
    replaced them, and results of operations that stayed in half precision. Empty unless the
    candidate is an upcast replay.
    """
    if not is_upcast(alignment.candidate):
        return {}
    fed = {e for pair in alignment.pairs if pair.candidate.entry.fed for e in pair.entries}
    paired = {entry for pair in alignment.pairs for entry in pair.entries}
    found: dict[Entry, float] = {}
    for side in map(Side, alignment.traces):
        weights = (e for e in side.trace if e.stage is Stage.PARAMETERS and not e.step)
        widened = weights if is_upcast(side.trace) else ()
        rounded = {entry: eps for entry in widened if is_low(eps := _eps_of_weight(entry))}
        kept = {side.user_of(weight_key(e)): eps for e, eps in rounded.items() if e not in fed}
        found |= rounded | _after_half_operations(side, paired)
        for call in side.trace.calls.values():
            if (key := module_key(call)) in kept:
                found |= dict.fromkeys(_first_compared_after(call, side, paired), kept[key])
    return found


def _eps_of_weight(entry: Entry) -> float:
    """By its values, which may have been read from a file in half precision."""
    return dtype_named(type_shown(entry) or entry.dtype).eps


def _first_compared_after(call: Call, side: Side, paired: Set[Entry]) -> list[Entry]:
    """The tensors that a call's own code makes or, if no result is compared, its caller's."""
    for owner in side.trace.lineage(call.id):
        if not paired.isdisjoint(results := side.tensors(owner, Role.OUTPUT)):
            inner = side.children.get(owner.id, ())
            return [*results, *(e for child in inner for e in side.tensors(child, Role.INPUT))]
    return []


def _after_half_operations(side: Side, paired: Set[Entry]) -> dict[Entry, float]:
    """The eps of each tensor that a half-precision operation affects.

    Only operations since the last compared tensors or weights count.
    """
    compared = {e.made_by for e in side.trace if e in paired or belongs_to_weight(e)}
    behind: dict[int | None, float] = {}
    for operation in side.graph:
        operands = (behind.get(id, 0.0) for id in operation.operands if id not in compared)
        own = 0.0 if operation.id in compared else dtype_named(operation.dtype).eps
        if operation.is_float and is_low(eps := max([own, *operands])):
            behind[operation.id] = eps
    found = {entry: behind[entry.made_by] for entry in side.trace if entry.made_by in behind}
    # Up to 0.2.0, an upcast gave a model's outputs back their type before the loss was computed.
    cast_back = side.trace.environment.get("replay", {}).get("results", ())
    if is_low(eps := max((dtype_named(str(name)).eps for name in cast_back), default=0.0)):
        found |= {entry: eps for entry in side.trace if entry.role is Role.LOSS}
    return found

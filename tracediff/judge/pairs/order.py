"""The order of cause: inputs, parameters, forward, loss, backward, optimizer, updates."""

from collections.abc import Iterable

from tracediff.align.model import Pair, weight_key
from tracediff.align.side import Side
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import BEFORE_BACKWARD, Stage

_PLACES = {stage: place for place, stage in enumerate(Stage)}


def in_order_of_cause(pairs: Iterable[Pair], reference: Side) -> list[Pair]:
    trace = reference.trace
    first_calls = {call.step: call.id for call in reversed(list(trace.calls.values()))}
    # A tied weight's gradient is complete only when the backward pass reaches its first use.
    first_uses: dict[object, float] = {}
    for key, entry in reference.weights.items():
        tie = entry.checksum if len(entry.shape) > 1 and entry.checksum else key
        first_uses[tie] = min(first_uses.get(tie, 1.0), reference.position(key))

    def depth(entry: Entry) -> float:
        if entry.call is not None:
            return (reference.last_within[entry.call] + 0.5) / len(trace.calls)
        key = weight_key(entry)
        if key not in reference.weights:
            return -entry.id
        return first_uses.get(key) or first_uses.get(reference.weights[key].checksum, 0.0)

    def place(pair: Pair) -> tuple[int, int, float, int, int]:
        entry = pair.reference.entry
        stage, within = entry.stage, 0.0
        if stage is Stage.GRADIENTS and entry.role is not Role.NAMED:
            within = -depth(entry)
        elif stage in BEFORE_BACKWARD and entry.step in first_calls:
            is_given = stage is Stage.INPUTS and entry.call in (None, first_calls[entry.step])
            stage = Stage.INPUTS if is_given else Stage.ACTIVATIONS
        return entry.step, _PLACES[stage], within, entry.id, pair.candidate.entry.id

    return sorted(pairs, key=lambda pair: (pair.is_of_results, place(pair)))

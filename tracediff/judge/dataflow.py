"""Follows the forward pass, to know what each tensor can have been computed from.

A call's output is the work of its own code, and its input is the work of its caller's. Each call
has a frame, which holds all that its code has had in hand so far.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import islice

from tracediff.align.model import Pair, weight_key
from tracediff.align.side import ModuleKey, belongs_to_weight, module_key
from tracediff.frozen import Frozen
from tracediff.judge import tuning
from tracediff.judge.history import History, first_difference, pooled_error
from tracediff.judge.model import Reason, Ruling, Status
from tracediff.judge.noise.allowance import Noise
from tracediff.judge.quantized.formats import is_quantized
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Call, Entry, Role
from tracediff.trace.stages import Stage

_AFTER_FORWARD = (Stage.GRADIENTS, Stage.OPTIMIZER, Stage.UPDATES)


class Carried(Frozen, frozen=True):
    """The error that travels with a tensor, and what is known of its origin.

    It reaches only what can have been computed from that tensor. `a | b` joins two.
    """

    noise: Noise = Noise()
    accounted: Noise = Noise()
    """How much error the known sources upstream account for. Error beyond it may only double."""
    is_quantized: bool = False
    """Whether quantisation is among those sources."""
    is_excused: bool = False
    """Whether an excused difference is among them, such as a tipped choice."""

    def __or__(self, other: "Carried") -> "Carried":
        return Carried(
            self.noise | other.noise,
            self.accounted | other.accounted,
            self.is_quantized or other.is_quantized,
            self.is_excused or other.is_excused,
        )


@dataclass(eq=False)
class Frame:
    """What the code of one call has had in hand: its inputs, and its children's tensors."""

    call: Call | None
    """None for the script's own code."""
    rulings: list[Ruling] = field(default_factory=list)
    difference: Ruling | None = None
    _carried: Carried = field(default_factory=Carried)
    _before_last: Carried = field(default_factory=Carried)

    def carried_to(self, entry: Entry) -> Carried:
        """The error that reaches a tensor. One compared in parts gets none from its own parts."""
        is_last = bool(self.rulings) and self.rulings[-1].entry is entry
        return self._before_last if is_last else self._carried

    def add(self, ruling: Ruling, carried: Carried) -> None:
        self._before_last = self.carried_to(ruling.entry)
        self.rulings.append(ruling)
        self._carried |= carried
        if not ruling.status.agrees:
            self.difference = self.difference or ruling


class Upstream(Frozen, frozen=True):
    """All that one tensor can have been computed from."""

    frame: Frame
    weights: list[Ruling]
    carried: Carried
    """From its inputs and its weights together."""
    weight_noise: Noise
    difference: Ruling | None
    unseen: float
    """The share of a whole model's rounding that calls which were not compared may have added."""


class Dataflow:
    """The frames of the reference's calls, filled as their tensors are judged."""

    def __init__(self, history: History, unmeasured: Iterable[Pair]) -> None:
        self._history = history
        self._side = history.reference
        self._trace = history.alignment.reference
        self._compared_calls = {pair.reference.entry.call for pair in history.measured}
        self._scripts: dict[str, Frame] = defaultdict(lambda: Frame(None))
        """The script's own frame, for each case."""
        self._frames: dict[int, Frame] = {}
        self._weights: dict[tuple[int, ModuleKey | None], list[Ruling]] = defaultdict(list)
        self._kept: dict[ModuleKey, Carried] = defaultdict(Carried)
        """What each module may have kept from its earlier calls, as attention does in a cache."""
        self._reached = -1
        self._weights_of = cache(self._find_weights)
        hidden = (pair.reference.entry for pair in unmeasured)
        calls = (self._trace.calls[e.call] for e in hidden if e.call is not None and not e.cached)
        self._obscured = {f for c in calls for f in (self._enclosing(c.id), self._around(c))}
        """The frames with a tensor that could not be measured, and so an error that is unknown."""

    def upstream_of(self, pair: Pair) -> Upstream:
        entry, frame = pair.reference.entry, self.frame_of(pair)
        weights, of_weights = self._weights_of(frame.call)
        carried, difference = frame.carried_to(entry) | of_weights, frame.difference
        if frame.call is not None:
            carried |= self._kept[module_key(frame.call)]
            is_output = entry.role is Role.OUTPUT
            if self._has_hidden_inputs(pair) if is_output else self._began_unseen(frame):
                outer = self._around(frame.call)
                carried |= outer.carried_to(entry)
                difference = difference or outer.difference
        if frame.call in self._history.quantizing or is_quantized(pair):
            carried = carried.replace(is_quantized=True)
        difference = difference or first_difference(weights)
        unseen = self._unseen(pair, frame)
        return Upstream(frame, weights, carried, of_weights.noise, difference, unseen)

    def frame_of(self, pair: Pair) -> Frame:
        """The frame of the code that made a tensor."""
        entry = pair.reference.entry
        if entry.role is Role.INPUT and entry.call is not None:
            return self._around(self._trace.calls[entry.call])
        return self._enclosing(entry.call)

    def nearby(self, frame: Frame) -> list[Ruling]:
        """What a call has had in hand, after what the nearest calls around it have."""
        lineage = self._trace.lineage(frame.call.id if frame.call else None)
        ancestors = list(islice(lineage, tuning.MOST_FRAMES_SEARCHED))
        frames = dict.fromkeys(self._enclosing(call.id) for call in reversed(ancestors))
        return [ruling for outer in frames or [frame] for ruling in outer.rulings]

    def add(self, made: tuple[Ruling, Carried], continued: tuple[Ruling, Carried]) -> None:
        """Enter a tensor, with the error that it carries on.

        The code that made it holds its own value, even if a replay went on with another.
        """
        pair = made[0].pair
        entry = pair.reference.entry
        if belongs_to_weight(entry):
            if entry.stage is Stage.PARAMETERS:
                user = self._side.user_of(weight_key(entry))
                self._weights[entry.step, user].append(continued[0])
                self._weights_of.cache_clear()
            return
        if not is_in_forward_pass(pair):
            return
        inner, outer = (continued, made) if entry.role is Role.INPUT else (made, continued)
        own = self._enclosing(entry.call)
        own.add(*inner)
        if own.call is not None and entry.role is not Role.NAMED:
            self._around(own.call).add(*outer)
            # Quantisation's error has no ceiling, so a module's own would raise its next allowance.
            if not (own.call.is_kernel or (inner[1].is_quantized and entry.role is Role.OUTPUT)):
                self._kept[module_key(own.call)] |= inner[1]
            self._reached = max(self._reached, self._position(pair))

    def _enclosing(self, call: int | None) -> Frame:
        for ancestor in self._trace.lineage(call):
            if ancestor.id in self._compared_calls:
                if ancestor.id not in self._frames:
                    self._frames[ancestor.id] = Frame(ancestor)
                return self._frames[ancestor.id]
        return self._scripts[""]

    def _around(self, call: Call) -> Frame:
        return self._scripts[call.case_text] if call.case else self._enclosing(call.parent)

    def _began_unseen(self, frame: Frame) -> bool:
        """Whether a call took inputs, and nothing that it has had in hand was compared."""
        assert frame.call is not None
        return not frame.rulings and bool(self._side.tensors(frame.call, Role.INPUT))

    def _find_weights(self, call: Call | None) -> tuple[list[Ruling], Carried]:
        """The weights of a call's module and of uncompared modules inside it, and their error."""
        if call is None:
            return [], Carried()
        calls = [call]
        for inner in calls:
            children = self._side.children.get(inner.id, ())
            calls += [child for child in children if child.id not in self._compared_calls]
        modules = dict.fromkeys(map(module_key, calls))
        weights = [r for key in modules for r in self._weights.get((call.step, key), ())]
        if call.parent is None:  # A model may use its embedding as its head, and call no module.
            others = (
                ruling
                for (step, key), rulings in self._weights.items()
                if step == call.step and key not in modules
                for ruling in rulings
                if ruling.entry.root in (call.root, "") and is_quantized(ruling.pair)
            )
            weights += islice(others, 1)
        folded = (r.entry for r in weights if r.is_excused_as(Reason.FOLDED_NORM))
        left = max(
            (self._history.alignment.folded.get(entry, 0.0) for entry in folded), default=0.0
        )
        return weights, Carried(
            Noise.even(max(_pooled_weight_error(weights), left)),
            is_quantized=any(is_quantized(ruling.pair) for ruling in weights),
            is_excused=any(ruling.excuse for ruling in weights),
        )

    def _has_hidden_inputs(self, pair: Pair) -> bool:
        """Whether an output's call took floats that were not compared, or nothing at all."""
        compared = self._history.compared
        inputs = [
            given
            for trace, entry in zip(self._history.alignment.traces, pair.entries, strict=True)
            if entry.call is not None
            for given in trace.tensors_of(trace.calls[entry.call], Role.INPUT)
            # What a buffer held is an input only if the two sides agree that it is one.
            if given in compared
            or not (entry.stage is Stage.LOGITS and trace.is_overwritten(given))
        ]
        hidden = (given for given in inputs if given not in compared)
        return not inputs or any(not dtype_named(given.dtype).is_exact for given in hidden)

    def _position(self, pair: Pair) -> int:
        """The last call to have begun when a tensor came to be."""
        entry = pair.reference.entry
        if entry.call is None:
            return self._reached
        return self._side.last_within[entry.call] if entry.role is Role.OUTPUT else entry.call

    def _unseen(self, pair: Pair, frame: Frame) -> float:
        entry = pair.reference.entry
        is_opaque_model = (
            entry.role is Role.OUTPUT
            and frame.call is not None
            and frame.call.parent is None
            and all(ruling.entry.call == entry.call for ruling in frame.rulings)
        )
        if is_opaque_model or frame in self._obscured:
            return 1.0
        calls = max(self._position(pair) - self._reached - 1, 0)
        return math.sqrt(min(calls / tuning.MOST_CALLS_IN_MODEL, 1))


def is_in_forward_pass(pair: Pair) -> bool:
    """Whether later tensors of a forward pass can be computed from this one, weights aside."""
    entry = pair.reference.entry
    is_aside = entry.role is Role.STRESS or pair.is_of_results or belongs_to_weight(entry)
    return not (is_aside or entry.stage in _AFTER_FORWARD)


def _pooled_weight_error(weights: list[Ruling]) -> float:
    passed = [ruling for ruling in weights if ruling.status is Status.PASS]
    # A norm's statistics may be far larger than its gain, but make that gain's error no smaller.
    parameters = [ruling for ruling in passed if ruling.entry.role is Role.PARAMETER]
    return max(pooled_error(passed), pooled_error(parameters))

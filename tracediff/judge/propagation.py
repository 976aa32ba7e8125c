"""Follows the forward pass, to know what each tensor can have been computed from."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from tracediff.align.model import Pair, weight_key
from tracediff.align.side import ModuleKey, belongs_to_weight, module_key
from tracediff.frozen import Frozen
from tracediff.judge.excuses.experts import WITHIN_THE_BLOCK
from tracediff.judge.excuses.routing import Routings
from tracediff.judge.model import Ruling, Status
from tracediff.judge.quantized.pair import is_quantized
from tracediff.judge.rounding.noise import Noise
from tracediff.judge.rules.plain import is_discrete
from tracediff.judge.ruling_index import RulingIndex, pooled_error
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Call, Entry, Role
from tracediff.trace.stages import Stage

_BACKWARD = (Stage.GRADIENTS, Stage.OPTIMIZER, Stage.UPDATES)
_CALLS_IN_A_MODEL = 64
"""Rounding builds up as the root of their number, and after this many has its full size."""


@dataclass(eq=False)
class Scope:
    """What the code of one call has had in hand: its inputs, and its children's tensors."""

    call: Call | None
    rulings: list[Ruling] = field(default_factory=list)
    noise: Noise = field(default_factory=Noise)
    difference: Ruling | None = None
    _before_last: Noise = field(default_factory=Noise)

    def noise_for(self, entry: Entry) -> Noise:
        """A tensor that is compared in parts is not computed from its own earlier parts."""
        return self._before_last if self.rulings and self.rulings[-1].entry is entry else self.noise

    def add(self, ruling: Ruling, noise: Noise) -> None:
        self._before_last = self.noise_for(ruling.entry)
        self.rulings.append(ruling)
        self.noise |= noise
        if not ruling.status.agrees:
            self.difference = self.difference or ruling


class Sources(Frozen, frozen=True):
    scope: Scope
    weights: list[Ruling]
    noise: Noise
    difference: Ruling | None
    unseen: float
    """The share of a whole model's rounding that calls which were not compared may have added."""
    of_weights: Noise


class ErrorPropagation:
    def __init__(self, index: RulingIndex, unmeasured: Iterable[Pair]) -> None:
        self.routings = Routings(index)
        self._side = index.reference
        self._traces = index.alignment.reference, index.alignment.candidate
        self._compared = {entry for pair in index.measured for entry in pair.entries}
        self._compared_calls = {pair.reference.entry.call for pair in index.measured}
        # What the script's own code has had in hand, for each case.
        self._outside: dict[str, Scope] = defaultdict(lambda: Scope(None))
        self._scopes: dict[int, Scope] = {}
        self._weights: dict[tuple[int, ModuleKey | None], list[Ruling]] = defaultdict(list)
        # A module may keep tensors from its earlier calls, as attention does in a cache.
        self._remembered: dict[ModuleKey, Noise] = defaultdict(Noise)
        self._is_lossy = index.is_quantized
        self._folded = index.alignment.folded
        self._reached = -1
        self._weights_of = cache(self._find_weights)
        # Where a sketch hides some of what the code had in hand, so is the error in that.
        hidden = (pair.reference.entry for pair in unmeasured)
        calls = (
            self._traces[0].calls[e.call] for e in hidden if e.call is not None and not e.cached
        )
        self._obscured = {s for c in calls for s in (self._enclosing(c.id), self._around(c))}

    def sources_of(self, pair: Pair) -> Sources:
        entry = pair.reference.entry
        scope = self.scope_of(pair)
        weights, their_noise = self._weights_of(scope.call)
        noise, difference = scope.noise_for(entry) | their_noise, scope.difference
        if scope.call is not None:
            noise |= self._remembered[module_key(scope.call)]
            if entry.role is Role.OUTPUT and self._has_hidden_inputs(pair):
                outer = self._around(scope.call)
                noise, difference = noise | outer.noise_for(entry), difference or outer.difference
        difference = difference or next((w for w in weights if not w.status.agrees), None)
        return Sources(scope, weights, noise, difference, self._unseen(pair, scope), their_noise)

    def scope_of(self, pair: Pair) -> Scope:
        """An input is the work of the caller's code, and an output of the call's own."""
        entry = pair.reference.entry
        if entry.role is Role.INPUT and entry.call is not None:
            return self._around(self._traces[0].calls[entry.call])
        return self._enclosing(entry.call)

    def nearby(self, scope: Scope) -> list[Ruling]:
        """What a call has had in hand, after what the two calls around it have."""
        ancestors = list(self._traces[0].lineage(scope.call.id if scope.call else None))[:3]
        scopes = dict.fromkeys(self._enclosing(call.id) for call in reversed(ancestors))
        return [ruling for outer in scopes or [scope] for ruling in outer.rulings]

    def add(self, made: Ruling, continued: Ruling) -> None:
        """The code that made a tensor still holds its own, even if a replay handed on another."""
        entry = made.entry
        if belongs_to_weight(entry):
            if entry.stage is Stage.PARAMETERS:
                self._weights[entry.step, self._side.user_of(weight_key(entry))].append(continued)
                self._weights_of.cache_clear()
            return
        if entry.stage in _BACKWARD or entry.role is Role.STRESS or made.pair.is_of_results:
            return
        inner, outer = (continued, made) if entry.role is Role.INPUT else (made, continued)
        left = self._noise_left_by(inner)
        noises = left, left if outer is inner else self._noise_left_by(outer)
        own = self._enclosing(entry.call)
        own.add(inner, noises[0])
        if own.call is not None and entry.role is not Role.NAMED:
            self._around(own.call).add(outer, noises[1])
            # Quantisation's error has no ceiling, so a module's own would raise its next allowance.
            if not (own.call.is_kernel or (self._is_lossy and entry.role is Role.OUTPUT)):
                self._remembered[module_key(own.call)] |= noises[0]
            self._reached = max(self._reached, self._position(made.pair))

    def _noise_left_by(self, ruling: Ruling) -> Noise:
        """Only rounding may widen later allowances. A fault passes on the noise that it got."""
        is_choice = is_discrete(ruling.pair) or self.routings.weighs_choices(ruling.pair)
        if is_choice or not ruling.status.agrees or _is_excused_outright(ruling):
            return self.sources_of(ruling.pair).noise
        return Noise.seen_in(ruling.measurement)

    def _enclosing(self, call: int | None) -> Scope:
        for ancestor in self._traces[0].lineage(call):
            if ancestor.id in self._compared_calls:
                return self._scopes.setdefault(ancestor.id, Scope(ancestor))
        return self._outside[""]

    def _around(self, call: Call) -> Scope:
        return self._outside[call.case_text] if call.case else self._enclosing(call.parent)

    def _find_weights(self, call: Call | None) -> tuple[list[Ruling], Noise]:
        """Those of a call's module, and of the modules inside it that were not compared."""
        if call is None:
            return [], Noise()
        calls = [call]
        for inner in calls:
            children = self._side.children.get(inner.id, ())
            calls += [child for child in children if child.id not in self._compared_calls]
        modules = dict.fromkeys(map(module_key, calls))
        weights = [r for key in modules for r in self._weights.get((call.step, key), ())]
        if call.parent is None:  # A model may use its embedding as its head, and call no module.
            others = (
                rs
                for (step, key), rs in self._weights.items()
                if step == call.step and key not in modules
            )
            weights += [r for rulings in others for r in rulings if is_quantized(r.pair)][:1]
        left = max((self._folded.get(ruling.entry, 0.0) for ruling in weights), default=0.0)
        return weights, _pooled(weights) | Noise.even(left)

    def _has_hidden_inputs(self, pair: Pair) -> bool:
        inputs = [
            given
            for trace, entry in zip(self._traces, pair.entries, strict=True)
            if entry.call is not None
            for given in trace.tensors_of(trace.calls[entry.call], Role.INPUT)
            # What a buffer held is an input only if the two sides agree that it is one.
            if given in self._compared
            or not (entry.stage is Stage.LOGITS and trace.is_overwritten(given))
        ]
        hidden = (given for given in inputs if given not in self._compared)
        return not inputs or any(not dtype_named(given.dtype).is_exact for given in hidden)

    def _position(self, pair: Pair) -> int:
        """The last call to have begun when a tensor came to be."""
        entry = pair.reference.entry
        if entry.call is None:
            return self._reached
        return self._side.last_within[entry.call] if entry.role is Role.OUTPUT else entry.call

    def _unseen(self, pair: Pair, scope: Scope) -> float:
        entry = pair.reference.entry
        is_opaque_model = (
            entry.role is Role.OUTPUT
            and scope.call is not None
            and scope.call.parent is None
            and all(ruling.entry.call == entry.call for ruling in scope.rulings)
        )
        if is_opaque_model or scope in self._obscured:
            return 1.0
        calls = self._position(pair) - self._reached - 1
        return math.sqrt(min(max(calls, 0) / _CALLS_IN_A_MODEL, 1))


def _is_excused_outright(ruling: Ruling) -> bool:
    """Unlike a tipped choice, such a difference does not travel on as noise."""
    is_loss = ruling.entry.stage is Stage.LOSS
    return ruling.reason in WITHIN_THE_BLOCK or bool(ruling.reason and is_loss)


def _pooled(weights: list[Ruling]) -> Noise:
    passed = [ruling for ruling in weights if ruling.status is Status.PASS]
    # Training moves a matrix along its inputs, so there its drift adds up over a whole row.
    is_trained = any(ruling.entry.step for ruling in weights)
    coherence = max((r.measurement.elements**0.25 / 2 for r in passed if is_trained), default=1.0)
    # A norm's statistics may be far larger than its gain, but make that gain's error no smaller.
    parameters = [ruling for ruling in passed if ruling.entry.role is Role.PARAMETER]
    return Noise.even(max(coherence, 1.0) * max(pooled_error(passed), pooled_error(parameters)))

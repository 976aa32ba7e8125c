"""One side of a comparison, while its ranks' tensors are being read as wholes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from tracediff.align.model import weight_key
from tracediff.align.ranks.distributed import DIRECTIONS, DistributedTensor, Shardings
from tracediff.align.ranks.options import ShardingOptions
from tracediff.align.ranks.whole import Whole
from tracediff.align.side import belongs_to_weight
from tracediff.config.placement_rules import MEAN, REPLICATED, PlacementRule, Sharding
from tracediff.errors import TracediffError
from tracediff.grouping import grouped
from tracediff.text import listed
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import Stage

AS_REPLICAS = REPLICATED, REPLICATED


class Support(Enum):
    """What a reading of a tensor rests on."""

    GIVEN = auto()
    """By the framework or the config."""
    VALUES = auto()
    """It agrees with a tensor of the other side."""
    ONE_REPLICA = auto()
    SHAPE = auto()
    NONE = auto()


@dataclass(frozen=True, eq=False)
class Reading:
    """One way in which a tensor may lie on the ranks, and the whole that it then is."""

    shardings: Shardings
    whole: Whole
    evidence: Support = Support.NONE


class Sharded:
    """One side's distributed tensors, with the readings that are settled so far."""

    def __init__(
        self, trace: Trace, tensors: Sequence[DistributedTensor], rules: Sequence[PlacementRule]
    ) -> None:
        self.trace = trace
        self.tensors = tensors
        self.options = ShardingOptions(trace, self.tensors)
        self.readings: dict[DistributedTensor, Reading] = {}
        self._rules = rules
        self._averaged: list[int] = []
        self._by_content: dict[Hashable, Reading] = {}
        self._by_name = grouped(self.tensors, lambda tensor: _name(tensor.entry))
        self._by_sort = grouped(self.tensors, lambda tensor: _sort(tensor.entry))
        self._places = {t: n for alike in self._by_sort.values() for n, t in enumerate(alike)}
        trained = (t for t in self.tensors if belongs_to_weight(t.entry))
        self._families = grouped(trained, _family)
        for tensor in self.tensors:
            if all(map(tensor.is_known, DIRECTIONS)):
                self.readings[tensor] = Reading(AS_REPLICAS, tensor.rows[0][0], Support.GIVEN)

    def namesake(self, entry: Entry) -> DistributedTensor | None:
        """This side's tensor with the same name, step and role as `entry`, or None.

        The same occurrence is preferred. If the sides split a batch differently, the first is
        taken.
        """
        found = self._by_name.get(_name(entry), [])
        found = [t for t in found if t.entry.root == entry.root] or found
        same = (t for t in found if t.entry.occurrence == entry.occurrence)
        return next(same, next(iter(found), None))

    def in_the_place_of(
        self, tensor: DistributedTensor, other: "Sharded"
    ) -> DistributedTensor | None:
        """This side's tensor in the place that `tensor` has among `other`'s of its step and role.

        None unless both sides have equally many. This pairs tensors whose names differ.
        """
        ref, cand = (side._by_sort.get(_sort(tensor.entry), []) for side in (self, other))
        return ref[other._places[tensor]] if len(ref) == len(cand) else None

    def repeats(self, entry: Entry) -> int:
        return len(self._by_name.get(_name(entry), ()))

    def family(self, tensor: DistributedTensor) -> Sequence[DistributedTensor]:
        """A weight's values, gradients, state and updates, which all lie alike."""
        if not belongs_to_weight(tensor.entry) or tensor.entry.role is Role.BUFFER:
            return [tensor]
        return self._families[_family(tensor)]

    def possible(self, tensor: DistributedTensor) -> Iterator[Reading]:
        if tensor in self.readings:
            yield self.readings[tensor]
            return
        if (rule := self._rule_for(tensor)) is not None:
            yield from self._as_ruled(tensor, rule)
            return
        partner = self._by_content.get(_content(tensor))
        options = [partner.shardings] if partner else self.options.of(tensor)
        yield from filter(None, (self._read(tensor, shardings) for shardings in options))

    def settle(self, tensor: DistributedTensor, reading: Reading) -> None:
        if tensor in self.readings:
            return
        if self._rule_for(tensor):
            reading = replace(reading, evidence=Support.GIVEN)
        self.readings[tensor] = reading
        self.options.learn(tensor, reading.shardings, is_sure=reading.evidence is Support.VALUES)
        if tensor.entry.role is Role.LOSS:
            self._averaged = [d for d in DIRECTIONS if reading.shardings[d] == MEAN]
        if not all(map(tensor.is_uniform, DIRECTIONS)):
            self._by_content[_content(tensor)] = reading
        for member in self.family(tensor):
            if member not in self.readings and not self._rule_for(member):
                self._follow(member, reading)

    def _read(self, tensor: DistributedTensor, shardings: Shardings) -> Reading | None:
        """`read`, dividing an activation's gradient by how many ranks average the loss."""
        reading = read(tensor, shardings)
        if reading is None or tensor.entry.role is not Role.OUTPUT_GRADIENT:
            return reading
        counts = (len(tensor.lines(d)[0]) for d in self._averaged if shardings[d].is_split)
        whole = replace(reading.whole, divisor=reading.whole.divisor * math.prod(counts))
        return replace(reading, whole=whole)

    def _follow(self, member: DistributedTensor, lead: Reading) -> None:
        # Each term of a sum has the gradient of the whole.
        is_value = member.entry.stage in (Stage.PARAMETERS, Stage.UPDATES)
        across, within = (s if is_value or not s.is_partial else REPLICATED for s in lead.shardings)
        if reading := read(member, (across, within)):
            self.readings[member] = replace(reading, evidence=lead.evidence)

    def _rule_for(self, tensor: DistributedTensor) -> PlacementRule | None:
        """A weight's rule holds for its gradients and state, unless it makes it a sum."""
        entry = tensor.entry
        for rule in reversed(self._rules):
            is_of_weight = belongs_to_weight(entry) and rule.covers(entry.path)
            if (
                is_of_weight
                and entry.role in (Role.GRADIENT, Role.STATE)
                and rule.sharding.is_partial
            ):
                continue
            if is_of_weight or rule.covers(entry.name):
                return rule
        return None

    def _as_ruled(self, tensor: DistributedTensor, rule: PlacementRule) -> Iterator[Reading]:
        """On a grid, a rule is for the direction in which the model is shared out, not the data."""
        free = [d for d in DIRECTIONS if not tensor.is_known(d)]
        ruled = next((d for d in reversed(free) if not self.options.shares_data(d)), free[-1])
        options: dict[Shardings, None] = {}
        for across, within in self.options.of(tensor):
            shardings: list[Sharding] = [across, within]
            shardings[ruled] = rule.sharding
            options[shardings[0], shardings[1]] = None
        if not (readings := list(filter(None, (read(tensor, shardings) for shardings in options)))):
            shapes = listed(list(entry.shape) for entry in tensor.entries)
            raise TracediffError(
                f'[placement] says "{rule.sharding}" for {tensor.entry.name!r}, but in '
                f"{self.trace.path} its ranks hold the shapes {shapes}. Change the rule "
                f"{rule.pattern!r}."
            )
        yield from readings


def read(tensor: DistributedTensor, shardings: Shardings) -> Reading | None:
    whole = tensor.joined(shardings)
    return None if whole is None else Reading(tensor.fixed(shardings), whole)


def _sort(entry: Entry) -> Hashable:
    return entry.step, entry.role, entry.stage if entry.call is None else None


def _name(entry: Entry) -> Hashable:
    return _sort(entry), entry.name


def _family(tensor: DistributedTensor) -> Hashable:
    return weight_key(tensor.entry), tensor.shape, tensor.is_on_grid


def _content(tensor: DistributedTensor) -> Hashable:
    """The same bits under another name, as a module's output is the next one's input."""
    return belongs_to_weight(tensor.entry) and tensor, tensor.content

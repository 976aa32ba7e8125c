"""One side of a comparison, while its ranks' tensors are being read as wholes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from tracediff.align.model import weight_key
from tracediff.align.ranks.holdings import DIRECTIONS, Holding, Ways
from tracediff.align.ranks.options import Options
from tracediff.align.ranks.whole import Whole
from tracediff.align.side import belongs_to_weight
from tracediff.config.placement_rules import MEAN, REPLICATED, PlacementRule, Way
from tracediff.errors import TracediffError
from tracediff.grouping import grouped
from tracediff.text import listed
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import Stage

AS_REPLICAS = REPLICATED, REPLICATED


class Evidence(Enum):
    GIVEN = auto()
    """By the framework or the config."""
    VALUES = auto()
    """It agrees with a tensor of the other side."""
    ONE_REPLICA = auto()
    SHAPE = auto()
    NONE = auto()


@dataclass(frozen=True, eq=False)
class Reading:
    ways: Ways
    whole: Whole
    evidence: Evidence = Evidence.NONE


class Sharded:
    def __init__(
        self, trace: Trace, holdings: Sequence[Holding], rules: Sequence[PlacementRule]
    ) -> None:
        self.trace = trace
        self.holdings = holdings
        self.options = Options(trace, self.holdings)
        self.readings: dict[Holding, Reading] = {}
        self._rules = rules
        self._averaged: list[int] = []
        self._by_content: dict[Hashable, Reading] = {}
        self._by_name = grouped(self.holdings, lambda holding: _name(holding.entry))
        self._by_sort = grouped(self.holdings, lambda holding: _sort(holding.entry))
        self._places = {h: n for alike in self._by_sort.values() for n, h in enumerate(alike)}
        trained = (h for h in self.holdings if belongs_to_weight(h.entry))
        self._families = grouped(trained, _family)
        for holding in self.holdings:
            if all(map(holding.is_known, DIRECTIONS)):
                self.readings[holding] = Reading(AS_REPLICAS, holding.rows[0][0], Evidence.GIVEN)

    def namesake(self, entry: Entry) -> Holding | None:
        """Where the two sides cut a batch into other calls, the first of them."""
        found = self._by_name.get(_name(entry), [])
        found = [h for h in found if h.entry.root == entry.root] or found
        same = (h for h in found if h.entry.occurrence == entry.occurrence)
        return next(same, next(iter(found), None))

    def in_the_place_of(self, holding: Holding, other: "Sharded") -> Holding | None:
        """Two runs of one model have as many tensors of each sort, whatever they call them."""
        ours, theirs = (side._by_sort.get(_sort(holding.entry), []) for side in (self, other))
        return ours[other._places[holding]] if len(ours) == len(theirs) else None

    def repeats(self, entry: Entry) -> int:
        return len(self._by_name.get(_name(entry), ()))

    def family(self, holding: Holding) -> Sequence[Holding]:
        """A weight's values, gradients, state and updates, which all lie alike."""
        if not belongs_to_weight(holding.entry) or holding.entry.role is Role.BUFFER:
            return [holding]
        return self._families[_family(holding)]

    def possible(self, holding: Holding) -> Iterator[Reading]:
        if holding in self.readings:
            yield self.readings[holding]
            return
        if (rule := self._rule_for(holding)) is not None:
            yield from self._as_ruled(holding, rule)
            return
        twin = self._by_content.get(_content(holding))
        options = [twin.ways] if twin else self.options.of(holding)
        yield from filter(None, (self._read(holding, ways) for ways in options))

    def settle(self, holding: Holding, reading: Reading) -> None:
        if holding in self.readings:
            return
        if self._rule_for(holding):
            reading = replace(reading, evidence=Evidence.GIVEN)
        self.readings[holding] = reading
        self.options.learn(holding, reading.ways, is_sure=reading.evidence is Evidence.VALUES)
        if holding.entry.role is Role.LOSS:
            self._averaged = [d for d in DIRECTIONS if reading.ways[d] == MEAN]
        if not all(map(holding.is_uniform, DIRECTIONS)):
            self._by_content[_content(holding)] = reading
        for member in self.family(holding):
            if member not in self.readings and not self._rule_for(member):
                self._follow(member, reading)

    def _read(self, holding: Holding, ways: Ways) -> Reading | None:
        """Where the loss is the mean of the ranks' own, so is the gradient of an activation."""
        reading = read(holding, ways)
        if reading is None or holding.entry.role is not Role.OUTPUT_GRADIENT:
            return reading
        counts = (len(holding.lines(d)[0]) for d in self._averaged if ways[d].is_split)
        whole = replace(reading.whole, divisor=reading.whole.divisor * math.prod(counts))
        return replace(reading, whole=whole)

    def _follow(self, member: Holding, lead: Reading) -> None:
        # Each term of a sum has the gradient of the whole.
        is_value = member.entry.stage in (Stage.PARAMETERS, Stage.UPDATES)
        across, within = (w if is_value or not w.is_partial else REPLICATED for w in lead.ways)
        if reading := read(member, (across, within)):
            self.readings[member] = replace(reading, evidence=lead.evidence)

    def _rule_for(self, holding: Holding) -> PlacementRule | None:
        """A weight's rule holds for its gradients and state, unless it makes it a sum."""
        entry = holding.entry
        for rule in reversed(self._rules):
            is_of_weight = belongs_to_weight(entry) and rule.covers(entry.path)
            if is_of_weight and entry.role in (Role.GRADIENT, Role.STATE) and rule.way.is_partial:
                continue
            if is_of_weight or rule.covers(entry.name):
                return rule
        return None

    def _as_ruled(self, holding: Holding, rule: PlacementRule) -> Iterator[Reading]:
        """On a grid, a rule is for the direction in which the model is shared out, not the data."""
        free = [d for d in DIRECTIONS if not holding.is_known(d)]
        ruled = next((d for d in reversed(free) if not self.options.shares_data(d)), free[-1])
        options: dict[Ways, None] = {}
        for across, within in self.options.of(holding):
            ways: list[Way] = [across, within]
            ways[ruled] = rule.way
            options[ways[0], ways[1]] = None
        if not (readings := list(filter(None, (read(holding, ways) for ways in options)))):
            shapes = listed(list(entry.shape) for entry in holding.entries)
            raise TracediffError(
                f'[placement] says "{rule.way}" for {holding.entry.name!r}, but in '
                f"{self.trace.path} its ranks hold the shapes {shapes}. Change the rule "
                f"{rule.pattern!r}."
            )
        yield from readings


def read(holding: Holding, ways: Ways) -> Reading | None:
    whole = holding.joined(ways)
    return None if whole is None else Reading(holding.fixed(ways), whole)


def _sort(entry: Entry) -> Hashable:
    return entry.step, entry.role, entry.stage if entry.call is None else None


def _name(entry: Entry) -> Hashable:
    return _sort(entry), entry.name


def _family(holding: Holding) -> Hashable:
    return weight_key(holding.entry), holding.shape, holding.is_on_grid


def _content(holding: Holding) -> Hashable:
    """The same bits under another name, as a module's output is the next one's input."""
    return belongs_to_weight(holding.entry) and holding, holding.content

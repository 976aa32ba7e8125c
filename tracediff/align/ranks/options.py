"""The ways in which a tensor may be read, likeliest first, given what its trace has shown so far.

What is left out here can never be inferred. So a gradient is never a sum over the ranks: that
would explain away the very all-reduce that was forgotten.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product

from tracediff.align.model import weight_key
from tracediff.align.names import without_numbers
from tracediff.align.ranks.holdings import DIRECTIONS, Holding, Ways
from tracediff.align.side import ModuleKey, belongs_to_weight, owner_key, owner_of
from tracediff.config.placement_rules import MEAN, REPLICATED, SUM, Way
from tracediff.grouping import grouped
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import BEFORE_BACKWARD, Stage

_FUSED = (2, 3)


class Options:
    def __init__(self, trace: Trace, holdings: Sequence[Holding]) -> None:
        self.batch: dict[int, tuple[Way, int]] = {}
        """For each direction in which the ranks share out the data: how, and one rank's share."""
        self._trace = trace
        self._shows_data = any(h.entry.stage in (Stage.INPUTS, Stage.LOGITS) for h in holdings)
        self._splits_results: set[int] = set()
        self._shares: dict[Hashable, set[int]] = defaultdict(set)
        """For a direction and a module, how much of a split axis each rank has in its weights."""
        trained = (holding for holding in holdings if belongs_to_weight(holding.entry))
        self._weights = grouped(trained, lambda holding: weight_key(holding.entry))
        self._worked: dict[Hashable, Ways] = {}
        inputs = (h for h in holdings if h.entry.role is Role.INPUT)
        self._inputs = grouped(inputs, lambda h: (h.entry.root, h.entry.path))

    def of(self, holding: Holding) -> list[Ways]:
        both = [list(dict.fromkeys(self._along(holding, d))) for d in DIRECTIONS]
        found = [(across, within) for across, within in product(*both)]
        # What fitted the same tensor of another layer is tried first.
        return sorted(found, key=lambda ways: ways != self._worked.get(_kind(holding)))

    def learn(self, holding: Holding, ways: Ways, *, is_sure: bool) -> None:
        entry = holding.entry
        if is_sure and not belongs_to_weight(entry):
            self._worked[_kind(holding)] = ways
        is_of_root = entry.call is not None and self._trace.calls[entry.call].parent is None
        for direction in (d for d in DIRECTIONS if ways[d].is_split and holding.is_on_grid):
            way = ways[direction]
            if belongs_to_weight(entry):
                self._shares[direction, owner_of(entry)].add(holding.shape[way.axis])
            elif is_of_root or entry.stage is Stage.INPUTS:
                self._splits_results.add(direction)
                if entry.stage is Stage.INPUTS and not holding.is_uniform(direction):
                    self.batch[direction] = way, holding.shape[way.axis]

    def shares_data(self, direction: int) -> bool:
        given = (h for holdings in self._inputs.values() for h in holdings[:1])
        return any(h.entry.stage is Stage.INPUTS and not h.is_uniform(direction) for h in given)

    def batch_way(self, holding: Holding, direction: int) -> Way | None:
        entry = holding.entry
        if direction not in self.batch or belongs_to_weight(entry) or not holding.is_on_grid:
            return None
        way, share = self.batch[direction]
        if way.axis >= len(holding.shape) or holding.shape[way.axis] % max(share, 1):
            return None
        # A first axis of one may be there only to be broadcast.
        is_doubtful = share == 1 or holding.shape[way.axis] > share
        return None if is_doubtful and holding.is_uniform(direction) else way

    def _along(self, holding: Holding, direction: int) -> Iterator[Way]:
        entry, is_uniform = holding.entry, holding.is_uniform(direction)
        if holding.is_known(direction) or (entry.role is Role.STATE and not entry.path):
            yield REPLICATED
            return
        if entry.stage in BEFORE_BACKWARD and not holding.shape and not is_uniform:
            is_of_a_share = direction in self._splits_results or not self._shows_data
            yield from (MEAN, SUM) if is_of_a_share and _is_float(entry) else ()
            yield SUM if is_of_a_share else REPLICATED
            return
        yield from filter(None, [self.batch_way(holding, direction)])
        if self._looks_replicated(holding, direction):
            yield REPLICATED
        elif entry.role is Role.OUTPUT and self._contracts(holding, direction):
            yield SUM
        yield from self._splits(holding, direction)
        yield REPLICATED
        if _is_float(entry) and (_is_bias(holding) or (_may_be_partial(entry) and not is_uniform)):
            yield from [SUM] if _is_bias(holding) else [SUM, MEAN]

    def _looks_replicated(self, holding: Holding, direction: int) -> bool:
        """A weight's gradient looks as the weight does, and a new bias as its split matrix does."""
        if not belongs_to_weight(holding.entry) or holding.entry.role is Role.BUFFER:
            return holding.is_uniform(direction)
        weight = weight_key(holding.entry)
        shares = self._shares[direction, owner_key(weight)]
        is_like_its_matrix = len(holding.shape) == 1 and holding.shape[0] in shares
        return self._weights[weight][0].is_uniform(direction) and not is_like_its_matrix

    def _splits(self, holding: Holding, direction: int) -> Iterator[Way]:
        entry, shape = holding.entry, holding.shape
        axes = list(range(len(shape)))
        # A weight that is given a split input is split along what it sums over.
        if entry.stage is not Stage.INPUTS and (
            not belongs_to_weight(entry) or self._has_split_input(owner_of(entry), direction)
        ):
            axes.reverse()
        yield from (Way("split", axis) for axis in axes)
        if not holding.is_uniform(direction):
            yield from (Way("split", axis, sections) for sections in _FUSED for axis in axes)
            if shape and shape[0] and not belongs_to_weight(entry):
                yield Way("split", 0, shape[0])  # A sampler deals rows out in turn.

    def _has_split_input(self, module: ModuleKey, direction: int) -> bool:
        inputs = self._inputs.get(module, [])
        return bool(inputs) and not inputs[0].is_uniform(direction)

    def _contracts(self, holding: Holding, direction: int) -> bool:
        """Whether a module multiplies a split input by a split weight."""
        module = holding.entry.root, holding.entry.path
        is_split = bool(self._shares[direction, module])
        return is_split and _is_float(holding.entry) and self._has_split_input(module, direction)


def _kind(holding: Holding) -> Hashable:
    entry, uniform = holding.entry, tuple(map(holding.is_uniform, DIRECTIONS))
    return entry.role, without_numbers(entry.name), holding.shape, uniform, holding.is_on_grid


def _is_float(entry: Entry) -> bool:
    return not dtype_named(entry.dtype).is_exact


def _is_bias(holding: Holding) -> bool:
    """One that goes into a partial sum is kept by one rank, or divided among all."""
    entry = holding.entry
    return entry.role is Role.PARAMETER and len(holding.shape) == 1 and "bias" in entry.name


def _may_be_partial(entry: Entry) -> bool:
    is_computed = entry.stage in BEFORE_BACKWARD and entry.stage is not Stage.INPUTS
    return is_computed or entry.role is Role.OUTPUT_GRADIENT

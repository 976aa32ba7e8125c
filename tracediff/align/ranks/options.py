"""The ways in which a tensor may be read, likeliest first, given what its trace has shown so far.

What is left out here can never be inferred. So a gradient is never a sum over the ranks: that
would explain away the very all-reduce that was forgotten.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product

from tracediff.align.model import weight_key
from tracediff.align.names import without_numbers
from tracediff.align.ranks.distributed import DIRECTIONS, DistributedTensor, Shardings
from tracediff.align.side import ModuleKey, belongs_to_weight, owner_key, owner_of
from tracediff.config.placement_rules import MEAN, REPLICATED, SUM, Sharding
from tracediff.grouping import grouped
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import BEFORE_BACKWARD, Stage

_FUSED = (2, 3)


class ShardingOptions:
    """The shardings to try for each tensor of one trace, likeliest first."""

    def __init__(self, trace: Trace, tensors: Sequence[DistributedTensor]) -> None:
        self.batch: dict[int, tuple[Sharding, int]] = {}
        """For each direction in which the ranks share out the data: how, and one rank's share."""
        self._trace = trace
        self._shows_data = any(t.entry.stage in (Stage.INPUTS, Stage.LOGITS) for t in tensors)
        self._splits_results: set[int] = set()
        self._shares: dict[Hashable, set[int]] = defaultdict(set)
        """For a direction and a module, how much of a split axis each rank has in its weights."""
        trained = (tensor for tensor in tensors if belongs_to_weight(tensor.entry))
        self._weights = grouped(trained, lambda tensor: weight_key(tensor.entry))
        self._worked: dict[Hashable, Shardings] = {}
        inputs = (t for t in tensors if t.entry.role is Role.INPUT)
        self._inputs = grouped(inputs, lambda t: (t.entry.root, t.entry.path))

    def of(self, tensor: DistributedTensor) -> list[Shardings]:
        both = [list(dict.fromkeys(self._along(tensor, d))) for d in DIRECTIONS]
        found = [(across, within) for across, within in product(*both)]
        # What fitted the same tensor of another layer is tried first.
        return sorted(found, key=lambda shardings: shardings != self._worked.get(_kind(tensor)))

    def learn(self, tensor: DistributedTensor, shardings: Shardings, *, is_sure: bool) -> None:
        entry = tensor.entry
        if is_sure and not belongs_to_weight(entry):
            self._worked[_kind(tensor)] = shardings
        is_of_root = entry.call is not None and self._trace.calls[entry.call].parent is None
        for direction in (d for d in DIRECTIONS if shardings[d].is_split and tensor.is_on_grid):
            sharding = shardings[direction]
            if belongs_to_weight(entry):
                self._shares[direction, owner_of(entry)].add(tensor.shape[sharding.axis])
            elif is_of_root or entry.stage is Stage.INPUTS:
                self._splits_results.add(direction)
                if entry.stage is Stage.INPUTS and not tensor.is_uniform(direction):
                    self.batch[direction] = sharding, tensor.shape[sharding.axis]

    def shares_data(self, direction: int) -> bool:
        given = (t for tensors in self._inputs.values() for t in tensors[:1])
        return any(t.entry.stage is Stage.INPUTS and not t.is_uniform(direction) for t in given)

    def batch_sharding(self, tensor: DistributedTensor, direction: int) -> Sharding | None:
        entry = tensor.entry
        if direction not in self.batch or belongs_to_weight(entry) or not tensor.is_on_grid:
            return None
        sharding, share = self.batch[direction]
        if sharding.axis >= len(tensor.shape) or tensor.shape[sharding.axis] % max(share, 1):
            return None
        # A first axis of one may be there only to be broadcast.
        is_doubtful = share == 1 or tensor.shape[sharding.axis] > share
        return None if is_doubtful and tensor.is_uniform(direction) else sharding

    def _along(self, tensor: DistributedTensor, direction: int) -> Iterator[Sharding]:
        entry, is_uniform = tensor.entry, tensor.is_uniform(direction)
        if tensor.is_known(direction) or (entry.role is Role.STATE and not entry.path):
            yield REPLICATED
            return
        if entry.stage in BEFORE_BACKWARD and not tensor.shape and not is_uniform:
            is_of_a_share = direction in self._splits_results or not self._shows_data
            yield from (MEAN, SUM) if is_of_a_share and _is_float(entry) else ()
            yield SUM if is_of_a_share else REPLICATED
            return
        yield from filter(None, [self.batch_sharding(tensor, direction)])
        if self._looks_replicated(tensor, direction):
            yield REPLICATED
        elif entry.role is Role.OUTPUT and self._contracts(tensor, direction):
            yield SUM
        yield from self._splits(tensor, direction)
        yield REPLICATED
        if _is_float(entry) and (_is_bias(tensor) or (_may_be_partial(entry) and not is_uniform)):
            yield from [SUM] if _is_bias(tensor) else [SUM, MEAN]

    def _looks_replicated(self, tensor: DistributedTensor, direction: int) -> bool:
        """A weight's gradient looks as the weight does, and a new bias as its split matrix does."""
        if not belongs_to_weight(tensor.entry) or tensor.entry.role is Role.BUFFER:
            return tensor.is_uniform(direction)
        weight = weight_key(tensor.entry)
        shares = self._shares[direction, owner_key(weight)]
        is_like_its_matrix = len(tensor.shape) == 1 and tensor.shape[0] in shares
        return self._weights[weight][0].is_uniform(direction) and not is_like_its_matrix

    def _splits(self, tensor: DistributedTensor, direction: int) -> Iterator[Sharding]:
        entry, shape = tensor.entry, tensor.shape
        axes = list(range(len(shape)))
        # A weight that is given a split input is split along what it sums over.
        if entry.stage is not Stage.INPUTS and (
            not belongs_to_weight(entry) or self._has_split_input(owner_of(entry), direction)
        ):
            axes.reverse()
        yield from (Sharding("split", axis) for axis in axes)
        if not tensor.is_uniform(direction):
            yield from (Sharding("split", axis, sections) for sections in _FUSED for axis in axes)
            if shape and shape[0] and not belongs_to_weight(entry):
                yield Sharding("split", 0, shape[0])  # A sampler deals rows out in turn.

    def _has_split_input(self, module: ModuleKey, direction: int) -> bool:
        inputs = self._inputs.get(module, [])
        return bool(inputs) and not inputs[0].is_uniform(direction)

    def _contracts(self, tensor: DistributedTensor, direction: int) -> bool:
        """Whether a module multiplies a split input by a split weight."""
        module = tensor.entry.root, tensor.entry.path
        is_split = bool(self._shares[direction, module])
        return is_split and _is_float(tensor.entry) and self._has_split_input(module, direction)


def _kind(tensor: DistributedTensor) -> Hashable:
    entry, uniform = tensor.entry, tuple(map(tensor.is_uniform, DIRECTIONS))
    return entry.role, without_numbers(entry.name), tensor.shape, uniform, tensor.is_on_grid


def _is_float(entry: Entry) -> bool:
    return not dtype_named(entry.dtype).is_exact


def _is_bias(tensor: DistributedTensor) -> bool:
    """Whether a tensor is a bias parameter, which may be read as a sum over the ranks.

    A bias that is added to a partial sum is kept by one rank, or divided among all.
    """
    entry = tensor.entry
    return entry.role is Role.PARAMETER and len(tensor.shape) == 1 and "bias" in entry.name


def _may_be_partial(entry: Entry) -> bool:
    is_computed = entry.stage in BEFORE_BACKWARD and entry.stage is not Stage.INPUTS
    return is_computed or entry.role is Role.OUTPUT_GRADIENT

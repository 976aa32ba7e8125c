"""What is known about a pair before it is judged: its kind, its precision, and what it came from.

Allowances, checks and excuses are all functions of a `PairContext`.
"""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cached_property
from itertools import takewhile

from tracediff.align.model import Pair, weight_key
from tracediff.align.side import belongs_to_weight, module_key
from tracediff.config.tolerances import Tolerance
from tracediff.judge import tuning
from tracediff.judge.dataflow import Dataflow, Upstream
from tracediff.judge.history import History, first_difference, remembered
from tracediff.judge.model import Ruling
from tracediff.judge.noise.allowance import Noise
from tracediff.judge.noise.measured import value_key
from tracediff.judge.quantized.formats import part_name
from tracediff.trace.model import Call, Entry, Role
from tracediff.trace.operation_names import NUMPY
from tracediff.trace.operations import Graph, Operation
from tracediff.trace.stages import FORWARD, Stage


class ValueKind(Enum):
    """The kinds of value, each of which has its own estimate and its own rule."""

    FORWARD = auto()
    """An input or output of a call."""
    BRIEF = auto()
    """A model's input or output after some updates, in a step whose weights were not kept."""
    STRESS = auto()
    """A module's output for a variant of its input."""
    RESULT = auto()
    """What a script makes of a model's outputs."""
    NAMED = auto()
    """A tensor that has only a name, and no call to say where its error came from."""
    NAMED_GRADIENT = auto()
    """The same in the backward pass or the optimizer."""
    LOSS = auto()
    GRADIENT = auto()
    KERNEL_GRADIENT = auto()
    """What a lone kernel's backward pass hands to one of its arguments."""
    STATE = auto()
    """An optimizer's state."""
    SETTING = auto()
    """An optimizer's setting that differs."""
    LOADED = auto()
    """A weight before any training."""
    UNCHANGED = auto()
    """A weight that has the same bits, on both sides, as when it was last judged."""
    UPDATE = auto()
    """A weight that an optimizer has moved by one step."""
    STATISTIC = auto()
    """A buffer or untrained weight after one step, such as a batch norm's running mean."""
    DRIFTED = auto()
    """A weight after updates that were not recorded."""
    SAMPLED_UPDATE = auto()
    """What such updates did to a few elements of each matrix."""


_BY_ROLE = {
    Role.INPUT_GRADIENT: ValueKind.KERNEL_GRADIENT,
    Role.STRESS: ValueKind.STRESS,
    Role.SETTING: ValueKind.SETTING,
    Role.WEIGHT_SAMPLE: ValueKind.SAMPLED_UPDATE,
}
_BY_STAGE = {
    Stage.LOSS: ValueKind.LOSS,
    Stage.GRADIENTS: ValueKind.GRADIENT,
    Stage.OPTIMIZER: ValueKind.STATE,
}
_BACKWARD = (Stage.GRADIENTS, Stage.OPTIMIZER)
_AFTER_GRADIENTS = (Stage.OPTIMIZER, Stage.UPDATES)
GIVEN = (Stage.INPUTS, Stage.PARAMETERS)
"""The stages that a program is handed, and does not compute."""


class PairContext:
    """One pair, with the rulings that came before it."""

    def __init__(
        self, pair: Pair, tolerance: Tolerance, history: History, dataflow: Dataflow
    ) -> None:
        self.pair = pair
        self.entry = pair.reference.entry
        self.tolerance = tolerance
        self.history = history
        self.dataflow = dataflow
        self.measured = history.measured[pair]
        self.eps = history.precisions.of(pair)
        self.kind = self._kind()
        self.is_replayed = bool(history.replayed) and value_key(self.entry) in history.replayed

    @cached_property
    def upstream(self) -> Upstream:
        """What it was computed from in the forward pass."""
        return self.dataflow.upstream_of(self.pair)

    @cached_property
    def source_eps(self) -> float:
        """The eps of the precision that causes most of this pair's error.

        It may be coarser than `eps`, as for a float32 gradient of a bfloat16 forward pass.
        """
        coarsest = max(self.eps, self.history.precisions.coarsest_call)
        if self.kind is ValueKind.KERNEL_GRADIENT:
            return self.eps
        if coarsest == self.eps or self.kind is not ValueKind.FORWARD:
            return coarsest
        is_reached = self.upstream.carried.noise.typical >= tuning.LEAST_COARSE_ERROR
        return coarsest if is_reached else self.eps

    @property
    def noise(self) -> Noise | None:
        """How far rounding to `source_eps` moved the reference's own value, if that is known."""
        measured = self.history.noise
        in_eps = measured.in_eps(self.entry, self.source_eps) if measured else None
        return in_eps and in_eps * self.source_eps

    @cached_property
    def difference(self) -> Ruling | None:
        """Something that it was computed from, and that differs."""
        history, entry = self.history, self.entry
        if part := self.failed_part():
            return part
        match self.kind:
            case ValueKind.FORWARD:
                return self.upstream.difference
            case ValueKind.BRIEF:
                return self.upstream.difference or history.difference_before(entry)
            case ValueKind.STRESS:
                inside = self.calls_within
                return next((r for r in history.differences if r.entry.call in inside), None)
            case ValueKind.RESULT:
                earlier = (r for r in history.differences if not r.pair.is_of_results)
                unseen = next(earlier, None) if self.recipe.is_unwatched else None
                return (
                    first_difference(self.recipe.sources.values())
                    or unseen
                    or self._earlier_result()
                )
            case ValueKind.NAMED | ValueKind.NAMED_GRADIENT:
                return self._difference_before_named()
            case ValueKind.LOSS:
                forward = history.of_stage(entry.step, *FORWARD)
                return first_difference(forward) or history.difference_before(entry)
            case ValueKind.GRADIENT:
                return history.difference_before(entry) or self._difference_on_the_way_back()
            case ValueKind.KERNEL_GRADIENT:
                return first_difference(self.of_own_call)
            case ValueKind.STATE:
                own = first_difference(history.of_weight(self.pair, *_BACKWARD))
                return own or self._difference_in_gradients(entry.step)
            case ValueKind.UPDATE | ValueKind.STATISTIC:
                own = first_difference([self.earlier, *self.drivers])
                return own or self._difference_in_gradients(self.update_step)
            case ValueKind.UNCHANGED:
                return first_difference([self.earlier])
            case ValueKind.SETTING | ValueKind.DRIFTED | ValueKind.SAMPLED_UPDATE:
                return history.difference_before(entry)
            case ValueKind.LOADED:
                return None

    def own_code(self, side: int) -> list[Operation]:
        """A side's operations from the last compared tensors to this one, theirs included."""
        graph, compared = self.history.sides[side].graph, self.history.makers[side]
        last = graph.maker(self.pair.entries[side])
        return graph.behind(last, compared - {last.id}) if last else []

    def failed_part(self) -> Ruling | None:
        """For a quantised pair, the last of its parts that differs. They are judged just before."""
        latest = reversed(self.history.rulings)
        parts = takewhile(lambda r: part_name(r.pair) and self.pair in r.pair.basis, latest)
        return first_difference(parts)

    @property
    def earlier(self) -> Ruling:
        """For an UNCHANGED weight, its last ruling. For one that moved, that from before."""
        found = self._same_bits or self._before_update
        assert found is not None
        return found

    @property
    def update_step(self) -> int:
        """For a weight that moved, the step that moved it."""
        return self.entry.step if self.entry.stage is Stage.UPDATES else self.earlier.entry.step

    @cached_property
    def drivers(self) -> list[Ruling]:
        """For a weight that moved, its gradient and its optimizer's state in that step."""
        rulings = self.history.of_weight(self.pair, *_BACKWARD)
        return [ruling for ruling in rulings if ruling.entry.step == self.update_step]

    @cached_property
    def of_own_call(self) -> list[Ruling]:
        """For a KERNEL_GRADIENT, the rulings on its call's tensors and entering gradients."""
        return self.history.of_kernels[self.entry.call]

    @property
    def calls_within(self) -> range:
        """The ids of a tensor's call, and of all the calls inside that."""
        assert self.entry.call is not None
        return range(self.entry.call, self.history.reference.last_within[self.entry.call] + 1)

    @cached_property
    def recipe(self) -> "Recipe":
        """For a RESULT, how its script made it."""
        side = int(self.entry.role is not Role.RESULT)
        graph = self.history.sides[side].graph
        return Recipe(graph, self.pair.entries[side], _rulings_by_maker(self.history, side))

    def _kind(self) -> ValueKind:
        pair, entry = self.pair, self.entry
        if entry.role in _BY_ROLE:
            return _BY_ROLE[entry.role]
        if pair.is_of_results:
            return ValueKind.RESULT
        is_named = Role.NAMED in (entry.role, pair.candidate.entry.role)
        if is_named and not (entry.stage is Stage.LOSS and entry.size == 1):
            return ValueKind.NAMED_GRADIENT if entry.stage in _BACKWARD else ValueKind.NAMED
        if entry.stage in FORWARD:
            is_late = self.history.is_brief(pair) and entry.step > first_update(self.history)
            return ValueKind.BRIEF if is_late else ValueKind.FORWARD
        if entry.stage in _BY_STAGE:
            return _BY_STAGE[entry.stage]
        if entry.stage is Stage.UPDATES and not belongs_to_weight(entry):
            return ValueKind.NAMED
        return self._kind_of_weight()

    def _kind_of_weight(self) -> ValueKind:
        entry, history = self.entry, self.history
        if self._same_bits:
            return ValueKind.UNCHANGED
        before = self._before_update
        is_last = entry.optional and not history.of_stage(entry.step, Stage.PARAMETERS)
        if before is None or entry.step - before.entry.step > 1 or is_last:
            is_trained = entry.step or entry.stage is Stage.UPDATES
            return ValueKind.DRIFTED if is_trained else ValueKind.LOADED
        has_gradients = bool(history.of_stage(self.update_step, Stage.GRADIENTS))
        is_frozen = has_gradients and not any(ruling.measurement.size for ruling in self.drivers)
        return ValueKind.STATISTIC if entry.role is Role.BUFFER or is_frozen else ValueKind.UPDATE

    @cached_property
    def _same_bits(self) -> Ruling | None:
        earlier = self.history.of_weight(self.pair, Stage.PARAMETERS, Stage.UPDATES)
        return next((r for r in reversed(earlier) if _have_same_bits(r.pair, self.pair)), None)

    @cached_property
    def _before_update(self) -> Ruling | None:
        """The weight's latest value at the start of a step, in these types if there are several."""
        values = self.history.of_weight(self.pair, Stage.PARAMETERS)
        return max(
            (ruling for ruling in reversed(values) if have_same_shape(ruling.pair, self.pair)),
            key=lambda ruling: (ruling.entry.step, _have_same_types(ruling.pair, self.pair)),
            default=None,
        )

    def _earlier_result(self) -> Ruling | None:
        """A variable that differs, and that this result was computed from."""
        names = set(self.entry.computed_from) - {self.entry.slot}
        return next((r for r in self.history.differences if r.entry.slot in names), None)

    def _difference_before_named(self) -> Ruling | None:
        """The earlier difference that a hand-named tensor may have inherited, or None.

        The order of named tensors is unknown, so one counts only if it is an input or a weight.
        """
        first = self.history.difference_before(self.entry)
        if first is None or self.entry.stage in GIVEN:
            return None
        return first if first.entry.role is not Role.NAMED or first.entry.stage in GIVEN else None

    def _difference_in_gradients(self, step: int) -> Ruling | None:
        """Any difference up to a step's gradients, since clipping lets each reach every weight."""
        first = self.history.difference_before(self.entry)
        is_later = first and first.entry.step == step and first.entry.stage in _AFTER_GRADIENTS
        return None if is_later else first

    def _difference_on_the_way_back(self) -> Ruling | None:
        """In a replay, a faulty module whose backward pass reaches this gradient unreplaced."""
        entry, history = self.entry, self.history
        if not history.alignment.candidate.is_replay:
            return None
        faults = [ruling for ruling in history.differences if ruling.entry.step == entry.step]
        if not (faults and _is_backward_isolated(history)):
            return next(iter(faults), None)
        # The code that computed this gradient is that of a weight's user, or an output's caller.
        trace = history.alignment.reference
        callers = (c for c in list(trace.lineage(entry.call))[1:] if c in _paired_calls(history))
        maker = next(map(module_key, callers), None) or history.reference.user_of(weight_key(entry))
        forward = (ruling for ruling in faults if ruling.entry.stage in FORWARD)
        return next(
            (r for r in forward if maker in {*map(module_key, trace.lineage(r.entry.call))}), None
        )


class Recipe:
    """The operations that lead to a result from tensors that have been judged."""

    def __init__(self, graph: Graph, result: Entry, judged: Mapping[int | None, Ruling]) -> None:
        self.graph = graph
        self.last = graph.maker(result)
        self.operations: list[Operation] = graph.behind(self.last, judged) if self.last else []
        self.sources = {x: judged[x.id] for x in self.operations if x.id in judged}
        self.is_unwatched = any(x.name == NUMPY for x in self.operations)
        """Whether some of it ran where no operation is seen, as in NumPy."""


def have_same_shape(a: Pair, b: Pair) -> bool:
    return a.is_measurable and b.is_measurable and a.reference.shape == b.reference.shape


def _have_same_bits(a: Pair, b: Pair) -> bool:
    sides = zip(a.entries, b.entries, strict=True)
    return all(x.checksum is not None and x.checksum == y.checksum for x, y in sides)


def _have_same_types(a: Pair, b: Pair) -> bool:
    return all(x.dtype == y.dtype for x, y in zip(a.entries, b.entries, strict=True))


@remembered
def first_update(history: History) -> float:
    """The first step in which the reference trains."""
    trace = history.alignment.reference
    losses = (entry.step for entry in trace if entry.role is Role.LOSS)
    return min([*(run.step for run in trace.optimizer_runs), *losses], default=float("inf"))


@remembered
def _rulings_by_maker(history: History, side: int) -> dict[int | None, Ruling]:
    """The rulings on all but results, by the id of the operation that made one side's tensor.

    Results are judged last, so the map is complete when they ask for it.
    """
    rulings = (ruling for ruling in history.rulings if not ruling.pair.is_of_results)
    return {ruling.pair.entries[side].made_by: ruling for ruling in rulings}


@remembered
def _is_backward_isolated(history: History) -> bool:
    return any(e.fed and e.role is Role.OUTPUT_GRADIENT for e in history.alignment.candidate)


@remembered
def _paired_calls(history: History) -> set[Call]:
    return {call for call, _, _ in history.alignment.calls}

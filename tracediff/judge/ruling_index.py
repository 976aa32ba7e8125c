"""The rulings made so far, indexed by what later rules ask about them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from tracediff.align.model import Alignment, Pair, weight_key
from tracediff.align.side import ModuleKey, Side, belongs_to_weight, owner_key
from tracediff.grouping import grouped
from tracediff.judge.excuses.experts import WITHIN_THE_BLOCK
from tracediff.judge.model import Ruling, Status
from tracediff.judge.quantized.activations import quantizing_calls
from tracediff.judge.quantized.pair import is_quantized
from tracediff.judge.rounding.baseline import Baseline
from tracediff.judge.rounding.precision import Precisions
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

NUMERICALLY_ZERO = "the gradient is zero but for rounding"


class RulingIndex:
    def __init__(
        self,
        alignment: Alignment,
        reference: Side,
        measured: Mapping[Pair, Measurement],
        baseline: Baseline,
    ) -> None:
        self.alignment = alignment
        self.reference = reference
        self.measured = measured
        self.baseline = baseline
        self.precisions = Precisions(alignment)
        self.quantizing = quantizing_calls(alignment)
        self.is_quantized = bool(self.quantizing) or any(map(is_quantized, measured))
        self.rulings: list[Ruling] = []
        self.faulty: list[Ruling] = []
        self.first_difference: Ruling | None = None
        self.has_excuses = False
        self._by_stage: dict[tuple[int, Stage], list[Ruling]] = defaultdict(list)
        self._by_weight: dict[object, list[Ruling]] = defaultdict(list)
        outputs = (pair for pair in measured if pair.reference.entry.role is Role.OUTPUT)
        self.outputs_by_call = grouped(outputs, lambda pair: pair.reference.entry.call)
        inputs = (pair for pair in measured if pair.reference.entry.role is Role.INPUT)
        self.inputs_by_call = grouped(inputs, lambda pair: pair.reference.entry.call)
        self._by_module = grouped(measured, _module_moment)

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        return self.reference, Side(self.alignment.candidate)

    def add(self, made: Ruling, ruling: Ruling) -> None:
        """`ruling` is what later ones go by. It differs from the one `made` only in a replay."""
        self.rulings.append(made)
        if not made.status.agrees:
            self.faulty.append(made)
        self._by_stage[ruling.entry.step, ruling.entry.stage].append(ruling)
        if belongs_to_weight(ruling.entry):
            self._by_weight[weight_identity(ruling.pair)].append(ruling)
        self.has_excuses |= ruling.status is Status.EXCUSED
        if not ruling.status.agrees:
            self.first_difference = self.first_difference or ruling

    def of_stage(self, step: int, *stages: Stage) -> list[Ruling]:
        return [ruling for stage in stages for ruling in self._by_stage.get((step, stage), ())]

    def of_weight(self, pair: Pair, *stages: Stage) -> list[Ruling]:
        """The earlier rulings on the weight that a pair belongs to, oldest first."""
        rulings = self._by_weight.get(weight_identity(pair), ())
        return [ruling for ruling in rulings if ruling.entry.stage in stages]

    def module_size(self, pair: Pair) -> float:
        """The size of the largest tensor like this one that the same module has."""
        return max(self.measured[other].size for other in self._by_module[_module_moment(pair)])

    def agreeing_floats(self, step: int, *stages: Stage) -> Iterator[Ruling]:
        for ruling in self.of_stage(step, *stages):
            is_float = not ruling.pair.reference.dtype.is_exact
            if ruling.status.agrees and is_float and ruling.reason not in WITHIN_THE_BLOCK:
                yield ruling

    def is_brief(self, pair: Pair) -> bool:
        """Whether a side kept only the inputs and results of the run that a pair belongs to."""
        sides = zip((self.alignment.reference, self.alignment.candidate), pair.entries, strict=True)
        return any(e.call is not None and trace.calls[e.call].brief for trace, e in sides)

    def has_zero_gradient(self, pair: Pair) -> bool:
        gradients = self.of_weight(pair, Stage.GRADIENTS)
        entry = pair.reference.entry
        step = entry.step - (entry.stage is Stage.PARAMETERS)
        return any(r.reason == NUMERICALLY_ZERO and r.entry.step == step for r in gradients)

    def learning_rates(self, pair: Pair, step: int) -> tuple[float, float] | None:
        traces = self.alignment.reference, self.alignment.candidate
        runs = (
            trace.optimizer_run(e.path, step) for trace, e in zip(traces, pair.entries, strict=True)
        )
        ours, theirs = (run.settings.get("lr") if run else None for run in runs)
        return (ours, theirs) if isinstance(ours, float) and isinstance(theirs, float) else None


def weight_identity(pair: Pair) -> object:
    """Both sides' names, since the parts of a fused weight share one of them."""
    return tuple(map(weight_key, pair.entries))


def _module_moment(pair: Pair) -> tuple[int, Stage, str, ModuleKey]:
    entry = pair.reference.entry
    slot = entry.slot if entry.role is Role.STATE else ""
    return entry.step, entry.stage, slot, owner_key(weight_key(entry))


def pooled_error(rulings: Iterable[Ruling]) -> float:
    """Of several tensors taken together, so that a bias near zero does not count as a large one."""
    measured = [ruling.measurement for ruling in rulings]
    error = math.hypot(*(m.error_size * math.sqrt(m.elements) for m in measured))
    return error and error / math.hypot(*(m.size * math.sqrt(m.elements) for m in measured))

"""The rulings made so far, indexed by what later rules ask about them.

This is the only state of a comparison. It changes only through `History.add`, once for each pair,
so that an allowance or an excuse is a function of the pair and of the rulings before it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from tracediff.align.model import Alignment, Pair, weight_key
from tracediff.align.side import ModuleKey, Side, belongs_to_weight, owner_key
from tracediff.grouping import grouped
from tracediff.judge.model import Reason, Ruling, Status
from tracediff.judge.noise.measured import Experiments
from tracediff.judge.noise.precision import Precisions
from tracediff.judge.noise.upcast import left_in_half
from tracediff.judge.quantized.formats import quantizing_calls
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage

WITHIN_EXPERTS = (Reason.ROUTED, Reason.REORDERED)
"""Differences that end where the experts' results are joined, and so do not travel on as noise."""

_P = ParamSpec("_P")
_T = TypeVar("_T")


class History:
    """The measurements of all the pairs, and the rulings on those that have been judged."""

    def __init__(
        self,
        alignment: Alignment,
        reference: Side,
        measured: Mapping[Pair, Measurement],
        experiments: Experiments,
    ) -> None:
        self.alignment = alignment
        self.noise, self.replayed = experiments.noise, experiments.replayed
        self.inaccurate = experiments.inaccurate
        self.measured = measured
        self.reference = reference
        self.precisions = Precisions(alignment, left_in_half(alignment))
        self.quantizing = quantizing_calls(alignment)
        self.compared = {entry for pair in measured for entry in pair.entries}
        self.rulings: list[Ruling] = []
        self.differences: list[Ruling] = []
        """The rulings that do not agree."""
        self.losses: list[Ruling] = []
        """The losses that agree by their allowance, and not only by a given tolerance."""
        self.has_error = False
        """Whether any value so far has differed at all. If none has, nothing has drifted."""
        self.answers: dict[Hashable, Any] = {}
        """What the `remembered` functions have returned."""
        self.of_kernels: dict[int | None, list[Ruling]] = defaultdict(list)
        """By a lone kernel's call, the rulings on all but the gradients that leave it."""
        self._by_stage: dict[tuple[int, Stage], list[Ruling]] = defaultdict(list)
        self._by_weight: dict[object, list[Ruling]] = defaultdict(list)
        self._first_differences: dict[str, Ruling] = {}
        self._by_module = grouped(measured, _module_moment)
        self._by_call = grouped(
            measured, lambda p: (p.reference.entry.call, p.reference.entry.role)
        )

    def add(self, made: Ruling, continued: Ruling | None) -> None:
        """Enter a ruling. Later ones go by `continued`, which differs from it only in a replay.

        It is None for a part of a quantised tensor, since only the decoded values travel on.
        """
        self.rulings.append(made)
        if continued is None:
            return
        self.has_error |= bool(made.measurement.error_size) and not made.pair.is_of_results
        if not made.status.agrees:
            self.differences.append(made)
        elif is_loss(made.pair) and (made.is_within_allowance or made.excuse):
            self.losses.append(made)
        entry = continued.entry
        self._by_stage[entry.step, entry.stage].append(continued)
        is_of_call = entry.call is not None and entry.role is not Role.INPUT_GRADIENT
        if is_of_call and self.alignment.reference.calls[entry.call or 0].is_lone_kernel:
            self.of_kernels[entry.call].append(continued)
        if belongs_to_weight(entry):
            self._by_weight[weight_identity(continued.pair)].append(continued)
        if not continued.status.agrees:
            first = self._first_differences.setdefault(case := self._case_of(entry), continued)
            if first.doubt and continued.status is Status.FAIL:
                self._first_differences[case] = continued

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        return self.reference, Side(self.alignment.candidate)

    @cached_property
    def makers(self) -> Sequence[set[int | None]]:
        """For each side, the operations that made its compared tensors."""
        return [{pair.entries[side].made_by for pair in self.measured} for side in (0, 1)]

    def of_stage(self, step: int, *stages: Stage) -> list[Ruling]:
        return [ruling for stage in stages for ruling in self._by_stage.get((step, stage), ())]

    def of_weight(self, pair: Pair, *stages: Stage) -> list[Ruling]:
        """The earlier rulings on the weight that a pair belongs to, oldest first."""
        rulings = self._by_weight.get(weight_identity(pair), ())
        return [ruling for ruling in rulings if ruling.entry.stage in stages]

    def of_call(self, call: int | None, role: Role) -> list[Pair]:
        """The pairs of a call's inputs or outputs, whether or not they have been judged yet."""
        return self._by_call.get((call, role), [])

    def agreeing_floats(self, step: int, *stages: Stage) -> Iterator[Ruling]:
        """The rulings whose error is noise that later values inherit."""
        for ruling in self.of_stage(step, *stages):
            is_float = not ruling.pair.reference.dtype.is_exact
            if ruling.status.agrees and is_float and not ruling.is_excused_as(*WITHIN_EXPERTS):
                yield ruling

    def difference_before(self, entry: Entry) -> Ruling | None:
        """The first difference that can have reached a tensor by any way, such as the weights.

        One in another case of a sweep cannot have.
        """
        case = self._case_of(entry) if self._first_differences else ""
        firsts = self._first_differences.items()
        return next((first for own, first in firsts if not (case and own) or own == case), None)

    def module_size(self, pair: Pair) -> float:
        """The size of the largest tensor like this one that the same module has."""
        return max(self.measured[other].size for other in self._by_module[_module_moment(pair)])

    def is_brief(self, pair: Pair) -> bool:
        """Whether a side kept only the inputs and results of the run that a pair belongs to."""
        sides = zip(self.alignment.traces, pair.entries, strict=True)
        return any(e.call is not None and trace.calls[e.call].brief for trace, e in sides)

    def learning_rates(self, pair: Pair, step: int) -> tuple[float, float] | None:
        """Each side's rate for a weight in a step, if both recorded one."""
        sides = zip(self.alignment.traces, pair.entries, strict=True)
        runs = (trace.optimizer_run(entry.path, step) for trace, entry in sides)
        ref, cand = (run.settings.get("lr") if run else None for run in runs)
        return (ref, cand) if isinstance(ref, float) and isinstance(cand, float) else None

    def _case_of(self, entry: Entry) -> str:
        return "" if entry.call is None else self.alignment.reference.root_of(entry.call).case_text


def remembered(
    function: Callable[Concatenate[History, _P], _T],
) -> Callable[Concatenate[History, _P], _T]:
    """Works a function out once in a comparison. It may read only stages that are fully judged."""

    @wraps(function)
    def ask(history: History, /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        key = function, arguments, *keywords.items()
        if key not in history.answers:
            history.answers[key] = function(history, *arguments, **keywords)
        answer: _T = history.answers[key]
        return answer

    return ask


def is_loss(pair: Pair) -> bool:
    """Whether a pair is a training's loss, and no tensor of losses that was named by hand."""
    ref, cand = pair.entries
    return ref.stage is Stage.LOSS and (ref.size == 1 or Role.NAMED not in (ref.role, cand.role))


def weight_identity(pair: Pair) -> object:
    """Both sides' names of a weight, since the parts of a fused one share a name."""
    return tuple(map(weight_key, pair.entries))


def first_difference(rulings: Iterable[Ruling]) -> Ruling | None:
    return next((ruling for ruling in rulings if not ruling.status.agrees), None)


def pooled_error(rulings: Iterable[Ruling]) -> float:
    """The relative error of several tensors as one, in which a bias near zero counts for little."""
    measured = [ruling.measurement for ruling in rulings]
    error = math.hypot(*(m.error_size * math.sqrt(m.elements) for m in measured))
    return error and error / math.hypot(*(m.size * math.sqrt(m.elements) for m in measured))


def _module_moment(pair: Pair) -> tuple[int, Stage, str, ModuleKey]:
    entry = pair.reference.entry
    slot = entry.slot if entry.role is Role.STATE else ""
    return entry.step, entry.stage, slot, owner_key(weight_key(entry))

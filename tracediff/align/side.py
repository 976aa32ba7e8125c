"""One trace, indexed in the ways that the aligner asks about it."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from tracediff.align.model import WeightKey, weight_key
from tracediff.align.padding import is_mask
from tracediff.grouping import grouped
from tracediff.trace.model import Call, Entry, Role, Trace
from tracediff.trace.operations import Graph
from tracediff.trace.stages import Stage

ModuleKey = tuple[str, str]
"""A module's root and path."""

WEIGHT_ROLES = (Role.PARAMETER, Role.BUFFER, Role.GRADIENT, Role.STATE)


def module_key(call: Call) -> ModuleKey:
    return call.root, call.path


def owner_key(weight: WeightKey) -> ModuleKey:
    """The module that a weight is an attribute of."""
    root, name = weight
    return root, name[: max(name.rfind("."), name.rfind("/"), 0)]


def owner_of(entry: Entry) -> ModuleKey:
    return owner_key(weight_key(entry))


def belongs_to_weight(entry: Entry) -> bool:
    """Whether an entry is a weight, or its gradient, optimizer state or update."""
    if entry.role is Role.NAMED:
        return entry.stage is Stage.PARAMETERS
    return entry.role in WEIGHT_ROLES and bool(entry.path)


_WIDEST_FILTER = 15


class Side:
    """One trace, with its calls, weights and operations indexed."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.children = grouped(trace.calls.values(), lambda call: call.parent)
        self._roots = grouped(self.children.get(None, ()), lambda call: call.step)
        self.calls_of = grouped(trace.calls.values(), module_key)
        self.weights: dict[WeightKey, Entry] = {}
        """The entry that best shows each weight: its first value, if that was recorded."""
        for entry in sorted(filter(belongs_to_weight, trace), key=_as_example):
            self.weights.setdefault(weight_key(entry), entry)
        self.owned = grouped(self.weights, owner_key)
        self.has_outputs = any(entry.role is Role.OUTPUT for entry in trace)

    @cached_property
    def last_within(self) -> dict[int, int]:
        """For each call, the last call to begin before it ended."""
        last = {id: id for id in self.trace.calls}
        for call in reversed(list(self.trace.calls.values())):
            if call.parent is not None:
                last[call.parent] = max(last[call.parent], last[call.id])
        return last

    @cached_property
    def trained_runs(self) -> set[Call]:
        """The root calls that a loss came of: each module's last before it."""
        latest: dict[ModuleKey, Call] = {}
        trained: set[Call] = set()
        for entry in self.trace:
            if entry.role is Role.LOSS:
                trained.update(call for call in latest.values() if call.step == entry.step)
                latest.clear()
            elif entry.call is not None and (call := self.trace.calls[entry.call]).parent is None:
                latest[module_key(call)] = call
        return trained

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.trace)

    @cached_property
    def model_outputs(self) -> list[Entry]:
        roots = self.children.get(None, ())
        return [e for call in roots for e in self.tensors(call, Role.OUTPUT) if not e.cached]

    @cached_property
    def outputs_by_maker(self) -> dict[int, Entry]:
        return {e.made_by: e for e in reversed(self.model_outputs) if e.made_by is not None}

    @cached_property
    def root_tensors_by_maker(self) -> dict[int, Entry]:
        roots = self.children.get(None, ())
        inputs = (entry for call in roots for entry in self.tensors(call, Role.INPUT))
        return {e.made_by: e for e in inputs if e.made_by is not None} | self.outputs_by_maker

    def is_evaluation(self, run: Call) -> bool:
        """Whether a program that trains made this run for no loss."""
        return bool(self.trained_runs) and run not in self.trained_runs

    def roots(self, step: int) -> list[Call]:
        return self._roots.get(step, [])

    def subtree(self, roots: Iterable[Call]) -> list[Call]:
        """These calls and all that they made, in the order in which they began."""
        calls = list(roots)
        for call in calls:
            calls += self.children.get(call.id, ())
        return sorted(calls, key=lambda call: call.id)

    def user_of(self, weight: WeightKey) -> ModuleKey | None:
        """The innermost module around a weight that was ever called."""
        module = owner_key(weight)
        while module not in self.calls_of and module[1]:
            module = owner_key(module)
        return module if module in self.calls_of else None

    def position(self, weight: WeightKey) -> float:
        """How far through the model a weight is first used, from 0 to 1."""
        if (user := self.user_of(weight)) is None:
            return self.weights[weight].id / max(len(self.trace), 1)
        return self.calls_of[user][0].id / len(self.trace.calls)

    def tensors(self, call: Call, role: Role) -> Sequence[Entry]:
        return self.trace.tensors_of(call, role)

    def main_tensor(self, call: Call, role: Role) -> Entry | None:
        """A call's first input or output that is no cache, nor a mask or a loss beside others."""
        tensors = [entry for entry in self.tensors(call, role) if not entry.cached]
        is_given = role is Role.INPUT and call.parent is None
        tensors.sort(key=lambda entry: (entry.optional, is_given and is_mask(entry)))
        if call.is_kernel:  # It may take the buffer for its result first.
            tensors.sort(key=self.trace.is_overwritten)
        return next((e for e in tensors if e.stage is not Stage.LOSS), next(iter(tensors), None))

    def branch_point(self, call: Call) -> tuple[int | None, str | int]:
        """A key shared by calls with one caller and one main input, which may run in any order."""
        given = self.main_tensor(call, Role.INPUT)
        return call.parent, (given and given.checksum) or call.id

    def producer(self, call: Call) -> Call | None:
        """The innermost call whose output, bit for bit, is this call's main input."""
        entry = self.main_tensor(call, Role.INPUT)
        producer = None
        while entry and entry.origin is not None and entry.origin < entry.id:
            entry = self.trace.by_id.get(entry.origin)
            producer = entry.call if entry else producer
        return None if producer is None else self.trace.calls[producer]


def _as_example(entry: Entry) -> tuple[bool, bool, bool]:
    return entry.absent, entry.stage is not Stage.PARAMETERS, entry.role is Role.STATE


def is_stack(shape: tuple[int, ...]) -> bool:
    """Whether a shape looks like a stack of matrices, as of experts, and not like conv filters."""
    return len(shape) == 3 and min(shape[1:]) > min(shape[0], _WIDEST_FILTER)

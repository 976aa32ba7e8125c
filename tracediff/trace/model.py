"""What a trace holds: entries, the calls that they belong to, and notes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from tracediff.errors import TracediffError
from tracediff.frozen import Frozen
from tracediff.trace.dtypes import Array, as_values
from tracediff.trace.stages import Stage

Setting = bool | int | float | str | None | list[Any]
Settings = Mapping[str, Setting]
CASE, LAUNCH = "case.", "launch."
"""The prefixes of the settings that label a call's case, and that say how a kernel was run."""
ARGUMENT = "argument."
"""The prefix of the settings that were arguments of the call."""
RAN_ON = f"{LAUNCH}on"
"""The setting that tells a simulator from a device."""
QUANTIZES = "quantizes."
"""The prefix of the settings that say how a call quantises its activations."""
FIRST_POSITION = "first_position"
"""The setting that says how many tokens a run goes on from, if its cache is not seen."""
WRAPPER = "(wrapper)"
"""The slot of what the function around a plain function's run was given, or returned."""
CHANGED = "changed."
"""The prefix of the slot of an argument that its call changed."""
PRINTED, UNLABELLED = "print:", "print:@"
"""The prefixes of the slot of a printed result, and of one that has no words beside it."""
WORDS, BYTES = "(words)", "(bytes)"
"""The ends of the slots of the digests that stand for text, and for a file in no known format."""
BLANK = '"..."'
"""Stands for each string in the text of a statement."""

PRODUCTS = "products"
"""The fact that gives `Call.products` for code in no call."""
EXTRACTS_TO = "extracts_to"
"""The fact that gives the suffix of the files that `extract` can cut from a graph."""

REFUSED, NOT_FINITE = "sweep.refused", "sweep.not_finite"
"""The settings of a swept case on which the kernel raised, and of one where it gave no number."""

RAN_IN_CHILD = "ran_in_child"
"""The fact that a child process ran a model, which was not recorded."""

UNSEEN_UPDATE = (
    "the weights after an update were not captured, because the program applies the "
    "updates itself. Use the library's function for that, such as optax.apply_updates"
)
"""A note that traces of every format hold in these words."""


class Role(StrEnum):
    """What a tensor is to the module, parameter or step that it belongs to."""

    INPUT = "input"
    OUTPUT = "output"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    LOSS = "loss"
    GRADIENT = "gradient"
    OUTPUT_GRADIENT = "output_gradient"
    INPUT_GRADIENT = "input_gradient"
    """What a kernel's backward pass hands to one of its arguments."""
    STATE = "state"
    STRESS = "stress"
    NAMED = "named"
    RESULT = "result"
    WEIGHT_SAMPLE = "weight_sample"
    """A few elements of each of a model's matrices. A comparison turns two into their change."""
    SETTING = "setting"
    """An optimizer's. Only a comparison makes entries of these."""


CALL_GRADIENTS = (Role.OUTPUT_GRADIENT, Role.INPUT_GRADIENT)


class Outlet(StrEnum):
    """How a result left its program."""

    VARIABLE = "variable"
    LOOP = "loop"
    """It is, or is printed of, what a loop's last turn left behind. That states no intent."""
    PRINT = "print"
    FILE = "file"


class Descends(StrEnum):
    """Whether a result follows from a model, and not from a clock or a setting."""

    SURELY = "surely"
    PERHAPS = "perhaps"
    NO = "no"


class Data(Protocol):
    """Where an entry's bits are kept."""

    def bits(self) -> Array:
        """The bits in the entry's shape, read-only and, where possible, not yet in memory."""

    def verify(self) -> None:
        """Raise DamagedTraceError unless the bits are those that were recorded."""


class Entry(Frozen, frozen=True, eq=False, kw_only=True):
    """One recorded tensor. `docs/format.md` describes every field."""

    id: int
    name: str
    stage: Stage
    step: int
    dtype: str
    shape: tuple[int, ...]
    role: Role
    root: str = ""
    path: str = ""
    slot: str = ""
    occurrence: int = 0
    call: int | None = None
    origin: int | None = None
    made_by: int | None = None
    cached: bool = False
    after_draw: bool = False
    rank: int = 0
    placement: Mapping[str, Any] | None = None
    packing: Mapping[str, Any] | None = None
    fed: bool = False
    kept: bool = False
    optional: bool = False
    fingerprint_of: tuple[int, ...] | None = None
    noise: tuple[float, float, float] | None = None
    fine_noise: tuple[float, float, float] | None = None
    floor: tuple[float, float] | None = None
    outlet: Outlet | None = None
    descends: Descends = Descends.SURELY
    code: int = 0
    computed_from: tuple[str, ...] = ()
    resolution: float = 0.0
    checksum: str | None = None
    data: Data | None = None

    def __repr__(self) -> str:
        return (
            f"<Entry {self.label!r}: {self.stage}, step {self.step}, {self.dtype}{[*self.shape]}>"
        )

    @property
    def absent(self) -> bool:
        """Whether the framework had no value here, as for a parameter with no gradient."""
        return self.data is None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def label(self) -> str:
        """The name, numbered where one step holds it several times."""
        return f"{self.name}#{self.occurrence + 1}" if self.occurrence else self.name

    def read(self) -> Array:
        """The tensor in its true type, checked against its checksum."""
        if self.data is None:
            raise TracediffError(
                f"{self.name!r} was absent at step {self.step}, so it has no values. "
                "Check `entry.absent` before reading."
            )
        self.data.verify()
        return as_values(np.array(self.data.bits(), order="C"), self.dtype)


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Call:
    """One run of a module or kernel. Ids count up in the order in which calls began."""

    id: int
    parent: int | None
    step: int
    root: str
    path: str
    type: str
    kind: str = "module"
    occurrence: int = 0
    settings: Settings = field(default_factory=dict)
    source: str = ""
    lines: Sequence[int | None] = ()
    precision: str = ""
    products: str = ""
    brief: bool = False
    rank: int = 0

    @property
    def is_anonymous(self) -> bool:
        """Whether the module is no attribute of its model, so that its path is made up."""
        return self.kind == "anonymous"

    @property
    def is_kernel(self) -> bool:
        return self.kind == "kernel"

    @property
    def is_lone_kernel(self) -> bool:
        """Whether it is a kernel that no model called."""
        return self.is_kernel and self.parent is None

    @property
    def is_function(self) -> bool:
        return self.kind == "function"

    @property
    def is_graph(self) -> bool:
        """Whether it is a whole run of a graph, in a runtime that no replay can feed."""
        return self.kind == "graph"

    @property
    def case(self) -> Settings:
        """The labels that `tracediff.case` gave to a root."""
        return {k.removeprefix(CASE): v for k, v in self.settings.items() if k.startswith(CASE)}

    @property
    def case_text(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.case.items())


@dataclass(frozen=True, slots=True, kw_only=True)
class OptimizerRun:
    """One update by one optimizer, or by one of its parameter groups."""

    step: int
    type: str
    settings: Settings
    parameters: Sequence[str] = ()
    rank: int = 0


@dataclass(frozen=True, slots=True)
class SourceLine:
    """A line of the program, at which an operation ran."""

    file: str
    line: int
    text: str = ""
    """Its statement, with the strings blanked but for common words."""
    reads: tuple[int, ...] = field(default=(), compare=False)
    """The ids of the lines that assign what it reads."""


@dataclass(frozen=True, slots=True)
class UnreadFile:
    """A tensor file in a dump's folder that could not be read."""

    name: str
    reason: str
    checksum: str = ""
    """Of its bytes, by which it may still agree with its namesake."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Trace:
    """A trace opened for reading. Iterating gives its entries in the order recorded."""

    path: str
    complete: bool
    entries: Sequence[Entry] = field(repr=False)
    calls: Mapping[int, Call] = field(default_factory=dict, repr=False)
    optimizer_runs: Sequence[OptimizerRun] = field(default=(), repr=False)
    notes: Sequence[str] = field(default=(), repr=False)
    """What could not be captured, and where recording may have changed the run."""
    environment: Mapping[str, Any] = field(default_factory=dict, repr=False)
    ending: str = ""
    """Why an incomplete trace stopped."""
    ranks: int = 1
    """How many processes the run had."""
    missing_ranks: int = 0
    format: int = 0
    """The version that it was recorded in; 0 for a dump."""
    is_partial: bool = False
    """Whether its recorder saw only some steps' weights and gradients."""
    unread: Sequence[UnreadFile] = field(default=(), repr=False)
    operation_blocks: Sequence[Entry] = field(default=(), repr=False)
    """The bytes that `operations.Graph` reads."""
    lines: Mapping[int, SourceLine] = field(default_factory=dict, repr=False)
    dumped_at: Mapping[str, str] = field(default_factory=dict, repr=False)
    """A dump's names in the order in which they were written, with their source lines if known."""

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def stored(self) -> list[Entry]:
        """All that has bytes of its own."""
        return [*self.entries, *self.operation_blocks]

    def tensors_of(self, call: Call, role: Role) -> Sequence[Entry]:
        """A call's inputs or outputs, in order."""
        return self._by_call.get((call.id, role), ())

    def optimizer_run(self, parameter: str, step: int) -> OptimizerRun | None:
        """The run that updated a parameter in a step."""
        runs = (run for run in self.optimizer_runs if run.step == step)
        return next(
            (run for run in runs if not run.parameters or parameter in run.parameters), None
        )

    def is_overwritten(self, entry: Entry) -> bool:
        """Whether an entry is a kernel's argument as it was before the kernel changed it."""
        if entry.role is not Role.INPUT or entry.call is None:
            return False
        call = self.calls[entry.call]
        results = self.tensors_of(call, Role.OUTPUT) if call.is_kernel else ()
        return any(result.slot == CHANGED + entry.slot for result in results)

    def lineage(self, call: int | None) -> Iterator[Call]:
        """A call, then its parent, and so on up to its root."""
        while call is not None:
            yield self.calls[call]
            call = self.calls[call].parent

    @property
    def has_activation_gradients(self) -> bool:
        """Whether it was recorded with `--activation-grads`. A lone kernel has them anyway."""
        calls = (entry.call for entry in self if entry.role is Role.OUTPUT_GRADIENT)
        return any(call is None or not self.calls[call].is_lone_kernel for call in calls)

    def root_of(self, call: int | None) -> Call:
        return [*self.lineage(call)][-1]

    @cached_property
    def provisional(self) -> frozenset[Entry]:
        """What a recording that stopped early might still have replaced, so no fault shows in it.

        Gradients accumulate until an optimizer runs, and a step keeps only its last update.
        """
        if self.complete:
            return frozenset()
        last = {entry.rank: entry.step for entry in self.entries}
        optimized = {(run.rank, run.step) for run in self.optimizer_runs}
        return frozenset(
            entry
            for entry in self.entries
            if entry.step == last[entry.rank] and entry.role is not Role.NAMED
            if entry.stage is Stage.UPDATES
            or (entry.role is Role.GRADIENT and (entry.rank, entry.step) not in optimized)
        )

    @property
    def has_unseen_updates(self) -> bool:
        """Whether the program applied its updates where the recorder could not see the weights."""
        return UNSEEN_UPDATE in self.notes

    @property
    def keeps_briefs(self) -> bool:
        """Whether the steps that are not kept in full still have their inputs and results."""
        return bool(self.environment.get("briefs"))

    @property
    def is_replay(self) -> bool:
        return "replay" in self.environment

    @cached_property
    def runs_graphs(self) -> bool:
        return any(call.is_graph for call in self.calls.values())

    @cached_property
    def kernels_ran_on(self) -> Sequence[str]:
        places = (call.settings.get(RAN_ON) for call in self.calls.values())
        return sorted({str(place) for place in places if place})

    @cached_property
    def by_id(self) -> Mapping[int, Entry]:
        return {entry.id: entry for entry in self.entries}

    @cached_property
    def _by_call(self) -> Mapping[tuple[int | None, Role], Sequence[Entry]]:
        grouped: dict[tuple[int | None, Role], list[Entry]] = {}
        for entry in self.entries:
            grouped.setdefault((entry.call, entry.role), []).append(entry)
        return grouped

"""The write head of a recording: it knows the current step and stores tensors in it."""

import math
import shutil
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tracediff.capture.operations.node import Node
from tracediff.capture.operations.operation_log import OperationLog, Sent
from tracediff.capture.options import Options
from tracediff.capture.recorder import UnreadableError
from tracediff.capture.sketches import Sketches
from tracediff.streams import warn
from tracediff.text import byte_size
from tracediff.trace import arrays, fingerprints
from tracediff.trace.dtypes import HostTensor
from tracediff.trace.model import UNSEEN_UPDATE, Entry, Role
from tracediff.trace.stages import Stage
from tracediff.trace.writer import TraceWriter

_DISK_CHECK_INTERVAL = 64 << 20
_UNSEEN_GRADIENT_FUNCTION = (
    "the loss was not captured, because the gradient function was built before recording began. "
    "Build it inside `with tracediff.record(...)`, or run the script with `tracediff record`"
)


@dataclass(frozen=True)
class Snapshot:
    """A tensor on the host, valid until the program runs on."""

    tensor: HostTensor
    checksum: str

    @classmethod
    def of(cls, tensor: HostTensor) -> "Snapshot":
        if not tensor.bits.flags.c_contiguous:
            tensor = replace(tensor, bits=tensor.bits.copy(order="C"))
        return cls(tensor, arrays.checksum(arrays.raw_bytes(tensor.bits)))

    def kept(self) -> "Snapshot":
        """A copy that stays valid."""
        return Snapshot(replace(self.tensor, bits=self.tensor.bits.copy()), self.checksum)

    def brief(self) -> "Snapshot | None":
        """The fingerprint. None for a tensor that is kept whole in every step."""
        tensor = self.tensor
        row = fingerprints.row_shape(tensor.dtype, tensor.bits.shape)
        if row is None or tensor.packing or tensor.bits.size <= fingerprints.LARGEST_WHOLE:
            return None
        if math.prod(row) <= fingerprints.WIDTH:
            return None
        values = tensor.values()
        small = HostTensor.of(
            fingerprints.in_type_of(fingerprints.fingerprint(values, row), values)
        )
        return Snapshot(small, arrays.checksum(arrays.raw_bytes(small.bits)))


@dataclass
class Step:
    """What is remembered within one step."""

    number: int
    in_full: bool
    updated: bool = False
    held: bool = False
    """Whether the optimizer is still gathering gradients, so that its updates are zero."""
    awaits_weights: bool = False
    """Whether an optimizer has run whose effect on the weights was not yet seen."""
    buffers: dict[tuple[str, str], Snapshot] = field(default_factory=dict)
    """Buffers as the last call left them, in libraries whose models cannot be asked later."""
    statistics: dict[tuple[str, str], Snapshot] = field(default_factory=dict)
    """The buffers that calls have changed. They are stored even if the step has no update."""
    has_calls: bool = False
    logged: set[str] = field(default_factory=set)
    """The names given to `tracediff.log`."""
    losses: int = 0
    occurrences: Counter[Hashable] = field(default_factory=Counter)
    latest: dict[Hashable, Entry] = field(default_factory=dict)
    producers: dict[str, int | None] = field(default_factory=dict)
    """For a checksum, the latest output that had it."""
    given: set[str] = field(default_factory=set)
    """The checksums of the model's inputs and weights."""
    weights: dict[tuple[str, str], set[str]] = field(default_factory=dict)

    outputs: dict[tuple[int, ...], dict[str, int | None]] = field(default_factory=dict)
    """By shape and checksum, the operation that made each output of a model."""
    makers: dict[Stage, Node | None] = field(default_factory=dict)
    """The backward pass or the update that a stage's tensors now come from."""

    def count(self, *key: Hashable) -> int:
        """How many times this key has been counted before."""
        self.occurrences[key] += 1
        return self.occurrences[key] - 1


class StepWriter:
    def __init__(
        self, writer: TraceWriter, options: Options, to_host: Callable[[Any], HostTensor]
    ) -> None:
        self.writer = writer
        self.options = options
        self.operations = OperationLog(writer, to_host, keeps_inputs=Stage.INPUTS in options.stages)
        self.step = Step(0, options.keeps_step(0))
        self.backward_passes = 0
        """While one runs, a module call is the recomputation of an earlier one."""
        self.keeps_briefs = options.briefs and writer.ranks == 1
        """The fingerprints of shards could not be joined."""
        self.has_optimizer = False
        self._last_update: int | None = None
        self.notes: list[str] = []
        self.step_listeners: list[Callable[[int], None]] = []
        self.before_step_ends: list[Callable[[], None]] = []
        self.recent: list[Entry] | None = None
        """While this is a list, each new entry is added to it."""
        self.entry_listeners: list[Callable[[Entry], None]] = []
        self.retracted: set[int] = set()
        self._sketches = Sketches(writer, of_weights=options.sketch_weights)
        self._withdrawn = 0
        self._to_host = to_host
        self._next_disk_check = 0.0

    @property
    def entry_count(self) -> int:
        return self.writer.entry_count - self._withdrawn

    @property
    def last_update(self) -> int | None:
        return self.step.number if self.step.updated else self._last_update

    def begin_step(self) -> None:
        self.end_step()
        self._last_update = self.last_update
        number = self.step.number + 1
        self.step = Step(number, self.options.keeps_step(number))
        for listener in self.step_listeners:
            listener(number)

    def end_step(self) -> None:
        for listener in self.before_step_ends:
            listener()
        for (root, name), snapshot in self.step.statistics.items():
            if (Stage.UPDATES, root, name) not in self.step.latest:
                about = {"root": root, "path": name, "role": Role.BUFFER, "optional": True}
                self.supersede(name, Stage.UPDATES, snapshot, **about)
        if self.step.awaits_weights and self.wants(Stage.UPDATES):
            self.note(UNSEEN_UPDATE)

    def begin_step_if_updated(self) -> None:
        if self.step.updated:
            self.begin_step()

    def wants(self, stage: Stage, *, briefly: bool = False) -> bool:
        """`briefly` is for what is small enough to keep in every step."""
        is_small = stage is Stage.LOSS or (briefly and self.keeps_briefs)
        return stage in self.options.stages and (self.step.in_full or is_small)

    def note(self, text: str, *, warns: bool = False) -> None:
        """Tell the reader of the trace something, once. With `warns`, tell the user now too."""
        if text not in self.notes:
            if warns:
                warn(f"{text}.")
            self.notes.append(text)
            self.writer.add_note(text)

    def note_unseen_gradient_function(self) -> None:
        self.note(_UNSEEN_GRADIENT_FUNCTION, warns=True)

    def snapshot(self, value: Any) -> Snapshot | None:
        try:
            return Snapshot.of(self._to_host(value))
        except UnreadableError as reason:
            self.note(f"some tensors were not captured: {reason}")
            return None

    def add(
        self,
        name: str,
        stage: Stage,
        snapshot: Snapshot | None,
        node: Node | None = None,
        /,
        **about: Any,
    ) -> Entry:
        """Store a tensor in the current step. With no snapshot, store that it is absent."""
        about |= {"name": name, "stage": stage, "step": about.get("step", self.step.number)}
        node = node or self.step.makers.get(stage)
        about["made_by"] = node and node.id
        if "occurrence" not in about:
            about["occurrence"] = self.step.count(stage, about.get("root"), name)
        if snapshot is None:
            return self.writer.add_entry(None, dtype="", shape=(), **about)
        entry = self._sketches.add(snapshot.tensor, snapshot.checksum, about)
        if entry is None:
            self._check_disk(snapshot.tensor.bits.nbytes)
            entry = self.writer.add_entry(snapshot.tensor, snapshot.checksum, **about)
        if self.recent is not None:
            self.recent.append(entry)
        for listener in self.entry_listeners:
            listener(entry)
        return entry

    def add_operations(self, operations: Sequence[Sent]) -> None:
        """Code that was compiled in one step sends its samples in all the others too."""
        self.operations.add(operations, with_samples=self.step.in_full)

    def supersede(self, name: str, stage: Stage, snapshot: Snapshot | None, **about: Any) -> None:
        """Store a tensor of which a step keeps only the last version."""
        key = (stage, about.get("root"), name)
        earlier = self.step.latest.get(key)
        if earlier is None or earlier.checksum != (snapshot and snapshot.checksum):
            self.step.latest[key] = self.add(name, stage, snapshot, occurrence=0, **about)
            if earlier is not None:
                self.take_back(earlier)

    def withdraw(self, stage: Stage) -> None:
        """Take back all that this step has of a stage's weights."""
        for key, entry in list(self.step.latest.items()):
            if entry.stage is stage:
                self.take_back(self.step.latest.pop(key))

    def retract(self, entries: Sequence[Entry]) -> None:
        """Take back the only run that a model has had in this step, as if it had had none."""
        step, roots = self.step, {entry.root for entry in entries}
        for entry in entries:
            self.take_back(entry)
            self.retracted.add(entry.id)
            step.occurrences.pop((entry.stage, entry.root or None, entry.name), None)
            step.occurrences.pop((entry.root, entry.path), None)
            if entry.checksum and step.producers.get(entry.checksum) == entry.id:
                del step.producers[entry.checksum]
        for held in (step.weights, step.buffers, step.statistics):
            for key in [key for key in held if key[0] in roots]:
                del held[key]

    def take_back(self, entry: Entry) -> None:
        self.writer.withdraw(entry)
        self._withdrawn += 1

    def _check_disk(self, coming: int) -> None:
        size = self.writer.bytes_written + coming
        if size < self._next_disk_check:
            return
        self._next_disk_check = size + _DISK_CHECK_INTERVAL
        if (free := shutil.disk_usage(self.writer.folder).free) < size + _DISK_CHECK_INTERVAL:
            self._next_disk_check = float("inf")
            warn(
                f"the trace has reached {byte_size(size)} and its disk has only "
                f"{byte_size(free)} free. Record less with --steps, --stage, --include or --depth."
            )

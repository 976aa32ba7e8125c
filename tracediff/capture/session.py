"""One recording in progress: the object that recorders' hooks talk to."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from tracediff.capture.calls.following import Calls
from tracediff.capture.calls.kernel_calls import KernelCalls
from tracediff.capture.feeder import Replacements
from tracediff.capture.functional import FunctionalGradients
from tracediff.capture.hooks.guard import Guard
from tracediff.capture.hooks.patches import Patches
from tracediff.capture.options import Options
from tracediff.capture.recorder import Tensors
from tracediff.capture.tape import Tape
from tracediff.capture.tensors.host_tensors import NumpyTensors, one_value_an_element
from tracediff.capture.tensors.leaves import Leaf, Weight, find_leaves
from tracediff.capture.tensors.packer import pack
from tracediff.capture.tensors.quantized import Quantized, emptied, refilled, tensors_in
from tracediff.capture.training import Training
from tracediff.errors import TracediffError
from tracediff.text import dotted
from tracediff.trace.dtypes import HostTensor
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage
from tracediff.trace.writer import TraceWriter


class Session:
    def __init__(self, writer: TraceWriter, options: Options) -> None:
        self.options = options
        self.guard = Guard(is_replay=options.feeder is not None)
        self.patches = Patches(self.guard)
        self.frameworks: list[Tensors] = []
        self.tape = Tape(writer, options, self._to_host)
        self.calls = Calls(self)
        self.kernels = KernelCalls(self)
        self.training = Training(self)
        self.functional = FunctionalGradients(self)
        self.feeder = options.feeder(self) if options.feeder else None
        self._numpy = NumpyTensors()
        self._ignores_logs = False
        self._process = os.getpid()
        self._lock = threading.RLock()

    @property
    def is_open(self) -> bool:
        """False after the end or a failure, and in a forked child."""
        return self.patches.active and self.guard.failure is None and not self.is_forked

    @property
    def is_forked(self) -> bool:
        """Whether this is a child's copy, as in a data loader's worker."""
        return os.getpid() != self._process

    def add_framework(self, tensors: Tensors) -> None:
        self.frameworks.append(tensors)

    def note(self, text: str) -> None:
        """Tell the trace's reader what was not captured, or how recording changed the run."""
        self._write(partial(self.tape.note, text))

    def add_environment(self, facts: Mapping[str, Any]) -> None:
        self._write(partial(self.tape.writer.add_environment, facts))

    def deliver(self, action: Callable[..., None], *groups: Sequence[Leaf | Weight]) -> None:
        """Run `action(*groups)` once their values exist: now, or when traced code is run."""
        if not self.is_open:
            return
        values = [x for group in groups for item in group for x in tensors_in(item.value)]
        # Compiled code keeps the action, and must not keep the placeholders that it was traced on.
        blanks = [[replace(item, value=emptied(item.value)) for item in g] for g in groups]

        def with_values(computed: Sequence[Any]) -> None:
            given = iter(computed)
            filled = [
                [replace(item, value=refilled(item.value, given)) for item in g] for g in blanks
            ]
            self._write(partial(action, *filled))

        if not any(tensors.defer(with_values, values) for tensors in self.frameworks):
            self._write(partial(action, *groups))

    def exchange(
        self, action: Callable[..., None], *groups: Sequence[Leaf | Weight]
    ) -> Replacements:
        """Deliver tensors to be recorded, and return what a replay puts in their place."""
        if self.feeder is None:
            self.deliver(action, *groups)
            return {}
        self.deliver(lambda: None)  # What was still on its way must not be taken for these.
        entries: list[Entry] = []
        self.tape.recent = entries
        try:
            self.deliver(action, *groups)
        finally:
            self.tape.recent = None
        return self.feeder.replacements(entries, [item for group in groups for item in group])

    def replaced(self, tree: Any, replacements: Replacements) -> Any:
        """A container like `tree`, with the replacements made."""
        tensors = self.framework_of(next(iter(replacements.values()), None))
        return tensors.replace_in(tree, replacements) if tensors else tree

    def begin_step(self) -> None:
        with self.guard:
            self.deliver(self.tape.begin_step)

    @contextmanager
    def ignoring_logs(self) -> Iterator[None]:
        """For a run of the model that only creates its weights."""
        self.deliver(partial(setattr, self, "_ignores_logs", True))
        try:
            yield
        finally:
            self.deliver(partial(setattr, self, "_ignores_logs", False))

    def log(self, name: str, value: Any, stage: str) -> None:
        """Only a misuse raises."""
        if not isinstance(name, str):
            raise TracediffError(
                f"tracediff.log takes a name and then a tensor, not a {type(name).__name__} first."
            )
        try:
            add = partial(self._add_named, name, Stage.parse(stage), threading.get_ident())
            self.deliver(add, self._loggable(value))
        except TracediffError as error:
            raise TracediffError(f"cannot log {name!r}: {error}") from None
        except Exception as error:
            self.guard.contains(error)

    def framework_of(self, value: object) -> Tensors | None:
        return next((t for t in (*self.frameworks, self._numpy) if t.is_tensor(value)), None)

    def is_tensor(self, value: object) -> bool:
        return isinstance(value, Quantized) or self.framework_of(value) is not None

    def dtype_of(self, tensor: Any) -> str:
        """For a quantised tensor, the type that it is decoded to, where that can be told."""
        if isinstance(tensor, Quantized):
            return "" if tensor.biases is None else self.dtype_of(tensor.biases)
        return (self.framework_of(tensor) or self._numpy).dtype(tensor)

    def _loggable(self, value: Any) -> list[Leaf]:
        if _is_numbers(value):
            value = np.asarray(value)
        if leaves := find_leaves(value, lambda item: self.is_tensor(item) or _is_number(item)):
            return leaves
        raise TracediffError(
            f"this {type(value).__name__} holds no tensor. "
            "Give a tensor, a number, or a list or dict of them."
        )

    def _to_host(self, value: Any) -> HostTensor:
        tensors = self.framework_of(value)
        quantized = tensors.as_quantized(value) if tensors else value
        if isinstance(quantized, Quantized):
            return pack(quantized, self._bits_of)
        return one_value_an_element(self._bits_of(value))

    def _bits_of(self, value: Any) -> HostTensor:
        return (self.framework_of(value) or self._numpy).to_host(value)

    def _add_named(self, name: str, stage: Stage, thread: int, leaves: Sequence[Leaf]) -> None:
        if self._ignores_logs:
            return
        if self.tape.backward_passes and self.calls.log.depth(thread):
            return  # A checkpointed module is being recomputed.
        step = self.tape.step
        if step.updated and not step.has_calls and name in step.logged:
            self.tape.begin_step()  # With no modules, only the repetition shows a new step.
        self.tape.step.logged.add(name)
        call = self.calls.log.innermost(thread)
        for leaf in leaves if stage in self.options.stages else ():
            if snapshot := self.tape.snapshot(leaf.value):
                full_name = dotted(name, leaf.slot)
                about = {"role": Role.NAMED, "path": full_name, "call": call and call.id}
                self.tape.add(full_name, stage, snapshot, **about)

    def _write(self, action: Callable[[], None]) -> None:
        with self._lock:
            if self.is_open:
                action()


def _is_number(value: object) -> bool:
    return isinstance(value, Number)


def _is_numbers(value: object) -> bool:
    """Whether a value is a plain, rectangular list of numbers."""
    if not isinstance(value, list | tuple):
        return False
    if all(map(_is_number, value)):
        return True
    return all(map(_is_numbers, value)) and len({np.shape(row) for row in value}) == 1

"""Carries tensors from a running program, traced or not, to the trace."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tracediff.capture.children import Children
from tracediff.capture.hooks.guard import Guard
from tracediff.capture.hooks.patches import Patches
from tracediff.capture.injector import Injector, Replacements
from tracediff.capture.objects import is_a
from tracediff.capture.operations.operation_log import Sent
from tracediff.capture.options import Options
from tracediff.capture.recorder import Tensors
from tracediff.capture.step_writer import StepWriter
from tracediff.capture.tensors.host_tensors import NumpyTensors, one_value_an_element
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.capture.tensors.packer import pack
from tracediff.capture.tensors.quantized import Quantized, emptied, refilled, tensors_in
from tracediff.errors import TracediffError
from tracediff.trace.dtypes import HostTensor
from tracediff.trace.model import Entry
from tracediff.trace.writer import TraceWriter

Carried = Sequence[Leaf | Weight | Sent]


class Nesting(threading.local):
    """Counts the `with` blocks that this thread is in."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1


class Channel:
    def __init__(self, writer: TraceWriter, options: Options) -> None:
        self.options = options
        self.is_replay = options.injector is not None
        self.ranks = writer.ranks
        self.guard = Guard(is_replay=self.is_replay)
        self.patches = Patches(self.guard)
        self.frameworks: list[Tensors] = []
        self.half_hooked: dict[Tensors, str] = {}
        """With the reason. A trace of one of these would lack stages, and look whole."""
        self.steps = StepWriter(writer, options, self.to_host)
        self.injector: Injector | None = None
        self.unobserved = Nesting()
        """Within `with`, this thread's operations are not the program's, and are not recorded."""
        self.paused = Nesting()
        """Within `with`, this thread records nothing, as while a model is being converted."""
        self.children = Children()
        self._numpy = NumpyTensors()
        self._process = os.getpid()
        self._lock = threading.RLock()

    @property
    def is_open(self) -> bool:
        """False after the end or a failure, during a pause, and in a forked child."""
        is_running = self.patches.active and self.guard.failure is None
        return is_running and not (self.paused.depth or self.is_forked)

    @property
    def is_forked(self) -> bool:
        """Whether this is a child's copy, as in a data loader's worker."""
        return os.getpid() != self._process

    def add_framework(self, tensors: Tensors) -> None:
        self.frameworks.append(tensors)

    def note(self, text: str) -> None:
        """Tell the trace's reader what was not captured, or how recording changed the run."""
        self._write(partial(self.steps.note, text))

    def add_environment(self, facts: Mapping[str, Any]) -> None:
        self._write(partial(self.steps.writer.add_environment, facts))

    def deliver(self, action: Callable[..., None], *groups: Carried) -> None:
        """Run `action(*groups)` once their values exist: now, or when traced code is run."""
        if not self.is_open:
            return
        values = [x for group in groups for item in group for x in tensors_in(item.value)]
        held = list(groups)

        def with_values(computed: Sequence[Any]) -> None:
            given = iter(computed)
            filled = [
                [replace(x, value=refilled(emptied(x.value), given)) for x in g] for g in held
            ]
            self._write(partial(action, *filled))

        with self.unobserved:
            if any(tensors.defer(with_values, values) for tensors in self.frameworks):
                # Compiled code keeps the action, and must not keep what it was traced on.
                held[:] = [[replace(x, value=emptied(x.value)) for x in g] for g in groups]
            else:
                self._write(partial(action, *groups))

    def exchange(self, action: Callable[..., None], *groups: Carried) -> Replacements:
        """Deliver tensors to be recorded, and return what a replay puts in their place."""
        if self.injector is None:
            self.deliver(action, *groups)
            return {}
        self.deliver(lambda: None)  # What was still on its way must not be taken for these.
        entries: list[Entry] = []
        self.steps.recent = entries
        try:
            self.deliver(action, *groups)
        finally:
            self.steps.recent = None
        items = [item for group in groups for item in group if not isinstance(item, Sent)]
        return self.injector.replacements(entries, items)

    def replaced(self, tree: Any, replacements: Replacements) -> Any:
        """A container like `tree`, with the replacements made."""
        tensors = self.framework_of(next(iter(replacements.values()), None))
        return tensors.replace_in(tree, replacements) if tensors else tree

    def framework_of(self, value: object) -> Tensors | None:
        for tensors in self.frameworks:
            if tensors.is_tensor(value):
                return tensors
        return self._numpy if self._numpy.is_tensor(value) else None

    def is_tensor(self, value: object) -> bool:
        return is_a(value, Quantized) or self.framework_of(value) is not None

    def dtype_of(self, tensor: Any) -> str:
        """For a quantised tensor, the type that it is decoded to, where that can be told."""
        if isinstance(tensor, Quantized):
            return "" if tensor.biases is None else self.dtype_of(tensor.biases)
        return (self.framework_of(tensor) or self._numpy).dtype(tensor)

    def products(self, inputs: Sequence[Any], weights: Sequence[Any] = ()) -> str:
        """What the device of these tensors now rounds float32 products to, if anything."""
        for tensors in self.frameworks:
            a, b = (
                [x for x in group if tensors.is_tensor(x) and tensors.dtype(x) == "float32"]
                for group in (inputs, weights)
            )
            if a or b:
                with self.unobserved:
                    return tensors.products(a, b)
        return ""

    def to_host(self, value: Any) -> HostTensor:
        tensors = self.framework_of(value)
        if tensors and tensors in self.half_hooked:
            raise TracediffError(self.half_hooked[tensors])
        quantized = tensors.as_quantized(value) if tensors else value
        if isinstance(quantized, Quantized):
            return pack(quantized, self._bits_of)
        return one_value_an_element(self._bits_of(value))

    def _bits_of(self, value: Any) -> HostTensor:
        return (self.framework_of(value) or self._numpy).to_host(value)

    def _write(self, action: Callable[[], None]) -> None:
        with self._lock, self.unobserved:
            if self.is_open:
                action()

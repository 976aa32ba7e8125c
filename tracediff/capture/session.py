"""One recording in progress: the object that recorders' hooks talk to."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from tracediff.capture.arithmetic import Arithmetic
from tracediff.capture.calls.following import Calls
from tracediff.capture.calls.kernel_calls import KernelCalls
from tracediff.capture.channel import Channel
from tracediff.capture.functional import FunctionalGradients
from tracediff.capture.functions.following import Functions
from tracediff.capture.graphs.following import Graphs
from tracediff.capture.operations.following import Operations
from tracediff.capture.operations.operation_log import Sent
from tracediff.capture.options import Options
from tracediff.capture.results.collecting import Results
from tracediff.capture.tensors.leaves import Leaf, find_leaves
from tracediff.capture.tensors.plain import as_array, is_plain
from tracediff.capture.training import Training
from tracediff.errors import TracediffError
from tracediff.text import dotted
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import PRODUCTS, RAN_IN_CHILD, Role
from tracediff.trace.stages import Stage
from tracediff.trace.writer import TraceWriter


class Session(Channel):
    def __init__(self, writer: TraceWriter, options: Options) -> None:
        super().__init__(writer, options)
        self.operations = Operations(self)
        self.arithmetic = Arithmetic(self, self.operations)
        self.calls = Calls(self, self.operations, self.arithmetic)
        self.kernels = KernelCalls(self.calls)
        self.graphs = Graphs(self, self.calls, self.operations)
        self.functions = Functions(self, self.calls, self.operations)
        self.training = Training(self, self.calls.log, self.operations, self.functions)
        self.functional = FunctionalGradients(self, self.calls, self.functions, self.training)
        self.results = Results(self, self.operations, self.calls)
        self.injector = options.injector(self) if options.injector else None
        self.before_finish: list[Callable[[], object]] = []
        """For a recorder that holds something back."""
        self._ignores_logs = False
        self._products = ""

    def finish(self) -> None:
        """Record what shows only once the program has ended."""
        for action in self.before_finish:
            action()
        self.functions.settle()
        scopes = self.operations.scopes.at_the_end()
        self.deliver(partial(self.calls.log.finish, scopes), self.calls.models.weights())
        self.results.finish(scopes)
        self.deliver(self.steps.operations.flush)
        if self.children.have_run_a_model:
            self.add_environment({RAN_IN_CHILD: True})

    def begin_step(self) -> None:
        with self.guard:
            self.functions.settle()
            self.deliver(self.steps.begin_step)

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
        misuse = None
        with self.guard:
            try:
                self._log(name, value, Stage.parse(stage))
            except TracediffError as error:
                misuse = TracediffError(f"cannot log {name!r}: {error}")
        if misuse:
            raise misuse

    def _log(self, name: str, value: Any, stage: Stage) -> None:
        add = partial(self._add_named, name, stage, threading.get_ident())
        with self.unobserved:
            leaves = self.operations.traced(self._loggable(value))
        self.operations.use(leaves)
        self._state_products(leaves)
        self.deliver(add, self.operations.behind(leaves), leaves)

    def _state_products(self, leaves: Sequence[Leaf]) -> None:
        """A logged tensor may come of products that no call shows."""
        products = self.products([leaf.value for leaf in leaves]) if self.is_open else ""
        if dtype_named(products).eps > dtype_named(self._products).eps:
            self._products = products
            self.add_environment({PRODUCTS: products})

    def _loggable(self, value: Any) -> list[Leaf]:
        found = find_leaves(value, lambda item: self.is_tensor(item) or is_plain(item))
        if leaves := [
            x if self.is_tensor(x.value) else replace(x, value=as_array(x.value)) for x in found
        ]:
            return leaves
        raise TracediffError(
            f"this {type(value).__name__} holds no tensor. "
            "Give a tensor, a number, a text, or a list or dict of them."
        )

    def _add_named(
        self, name: str, stage: Stage, thread: int, behind: Sequence[Sent], leaves: Sequence[Leaf]
    ) -> None:
        self.steps.add_operations(behind)
        if self._ignores_logs:
            return
        if self.steps.backward_passes and self.calls.log.depth(thread):
            return  # A checkpointed module is being recomputed.
        step = self.steps.step
        if step.updated and not step.has_calls and name in step.logged:
            self.steps.begin_step()  # With no modules, only the repetition shows a new step.
        self.steps.step.logged.add(name)
        call = self.calls.log.innermost(thread)
        for leaf in leaves if stage in self.options.stages else ():
            if snapshot := self.steps.snapshot(leaf.value):
                full_name = dotted(name, leaf.slot)
                about = {"role": Role.NAMED, "path": full_name, "call": call and call.id}
                self.steps.add(full_name, stage, snapshot, leaf.node, **about)

"""Makes results of what a program's variables hold at its end, if no watched operation made it."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from tracediff.capture.calls.describe import program_frames
from tracediff.capture.calls.scopes import Scope
from tracediff.capture.channel import Channel
from tracediff.capture.objects import is_a
from tracediff.capture.operations.node import Makers, Node, unwatched_node
from tracediff.capture.operations.results import LARGEST, Result
from tracediff.capture.operations.unwatched import unwatched_results
from tracediff.capture.step_writer import Snapshot
from tracediff.capture.tensors.leaves import names_cache
from tracediff.capture.tensors.plain import as_array, is_plain
from tracediff.trace.dtypes import HostTensor, dtype_named

_LAST_RUNS = 64


class Leftovers:
    def __init__(self, channel: Channel, makers: Makers) -> None:
        self.last_outputs: deque[Node] = deque(maxlen=_LAST_RUNS)
        self._channel, self._steps, self._makers = channel, channel.steps, makers
        self._calling_lines: set[tuple[str, int]] = set()

    def notice_run(self, outputs: Sequence[Node]) -> None:
        self.last_outputs += [node for node in outputs if node.shape][:1] or outputs[:1]
        # The innermost of each file, since a function that calls it may return anything.
        lines = {f.f_code.co_filename: f.f_lineno for f in reversed([*program_frames()])}
        self._calling_lines.update(lines.items())

    def add_to(
        self,
        found: list[Result],
        scopes: Sequence[Scope],
        to_host: Callable[[Any], HostTensor | None],
    ) -> None:
        # A number that is printed of an array does not replace it, so each kind is sought alone.
        kinds = (self._is_array, self._is_number) if self.last_outputs else ()
        for variable in chain(*(unwatched_results(scopes, self._calling_lines, k) for k in kinds)):
            value = variable.value
            host = to_host(value if self._channel.is_tensor(value) else as_array(value))
            if host is None or names_cache(variable.name) or self._is_recorded(host):
                continue
            array = host.values()
            twins = [result for result in found if np.array_equal(result.value.values(), array)]
            for twin in twins:  # Only its last step was not watched.
                twin.name = twin.name or variable.name
            if not twins:
                counts = variable.may_count and self._is_number(value)
                node = unwatched_node(array, [*self.last_outputs], variable.lines, may_count=counts)
                found.append(Result(node, self._steps.step.number, host, name=variable.name))

    def _is_array(self, value: Any) -> bool:
        is_wanted = type(value) is np.ndarray or not self._trains
        return is_wanted and 1 < self._floats_in(value) <= LARGEST

    def _is_number(self, value: Any) -> bool:
        if is_a(value, float | list) and is_plain(value) and not self._trains:
            return 0 < self._floats_in(as_array(value)) <= LARGEST
        return self._floats_in(value) == 1 and not self._trains

    @property
    def _trains(self) -> bool:
        """Then weights and running losses descend from the outputs too, and have other rules."""
        return bool(self._steps.step.losses) or self._steps.last_update is not None

    def _floats_in(self, value: Any) -> int:
        tensors, maker = self._channel.framework_of(value), self._makers.get(value)
        if tensors is None or tensors.is_traced(value) or (maker and maker.follows_model):
            return 0
        return prod(value.shape) if dtype_named(tensors.dtype(value)).kind == "float" else 0

    def _is_recorded(self, host: HostTensor) -> bool:
        """As an output that a compiled function only handed on."""
        return Snapshot.of(host).checksum in self._steps.step.producers

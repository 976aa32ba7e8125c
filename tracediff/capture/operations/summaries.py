"""Records what a framework's own loop makes of a model's runs, such as an evaluation's metrics."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tracediff.capture.calls.describe import program_positions
from tracediff.capture.channel import Channel
from tracediff.capture.operations import results
from tracediff.capture.operations.following import Operations
from tracediff.capture.operations.node import Node, Position, unwatched_node
from tracediff.capture.operations.operation_log import sent
from tracediff.capture.tensors.leaves import find_leaves
from tracediff.capture.tensors.plain import is_plain
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Role
from tracediff.trace.operation_names import CALL
from tracediff.trace.stages import Stage


class Summaries:
    def __init__(self, channel: Channel, operations: Operations) -> None:
        self._channel, self._operations, self._steps = channel, operations, channel.steps

    def add(self, values: Any, *, may_count: bool = False) -> None:
        """Report numbers or NumPy arrays, each as a result under its key.

        `may_count` says that they may count choices, as an accuracy does, which a near tie tips.
        """
        if not (self._operations.are_recorded and Stage.RESULTS in self._channel.options.stages):
            return
        for leaf in find_leaves(
            values, lambda item: isinstance(item, np.ndarray) or is_plain(item)
        ):
            array = np.array(leaf.value, np.float32 if isinstance(leaf.value, float) else None)
            if array.dtype.kind in "biuf" and array.size <= results.LARGEST:
                write = partial(self._write, leaf.slot, array, program_positions(), may_count)
                self._channel.deliver(write)

    def _write(self, name: str, array: Array, lines: Sequence[Position], may_count: bool) -> None:
        if (output := self._last_output()) is None:
            return
        node = unwatched_node(array, [output], lines, may_count=may_count)
        self._steps.operations.add(sent([node], len(node.operands) + 1))
        about = {"role": Role.RESULT, "slot": name, "optional": True}
        self._steps.add(name, Stage.RESULTS, self._steps.snapshot(array), node, **about)

    def _last_output(self) -> Node | None:
        """It stands for all the runs, of which compiled code shows only the last. No loss does."""
        outputs = self._steps.step.outputs.items()
        made = [(id, shape) for shape, alike in outputs for id in alike.values() if shape and id]
        if not made:
            return None
        id, shape = max(made)
        return Node(CALL, (), shape=shape, is_sent=True, id=id)

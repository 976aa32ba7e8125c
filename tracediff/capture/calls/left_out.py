"""Keeps what a filter leaves out from entering the trace another way.

A model's token ids are also its embedding's input, and any tensor may be an operation's sample.
"""

from collections.abc import Container, Sequence

from tracediff.capture.operations.operation_log import Sent
from tracediff.capture.options import Options
from tracediff.capture.step_writer import Snapshot
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import ARGUMENT, Role, Settings
from tracediff.trace.operation_names import MOVES
from tracediff.trace.stages import Stage


class LeftOut:
    """Marks operations as left out. What is computed from those alone is then left out too."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._keeps_inputs = Stage.INPUTS in options.stages

    def mark_given(
        self, behind: Sequence[Sent], weights: Sequence[Weight], inputs: Sequence[Leaf]
    ) -> None:
        """As a model begins: its inputs and weights, and the operations that made them."""
        options = self._options
        given: list[Leaf | Weight] = [] if self._keeps_inputs else [*inputs]
        if Stage.PARAMETERS not in options.stages:
            given += weights
        elif options.leaves_out_modules:
            given += (weight for weight in weights if not options.keeps_path(weight.name))
        nodes = {item.node for item in given}
        for item in reversed(behind) if nodes else ():
            nodes.update(item.operands if item.node in nodes else ())
        for node in filter(None, nodes):
            node.is_left_out = True

    def mark_outputs(self, behind: Sequence[Sent], outputs: Sequence[Leaf], is_kept: bool) -> None:
        """As a call ends. An output that is kept is no longer left out, whatever it was made of."""
        made = {leaf.node for leaf in outputs}
        for node in (item.node for item in behind if item.node in made):
            if not (is_kept and node.name in MOVES):
                node.is_left_out = not is_kept

    def shows_input(self, snapshot: Snapshot, role: Role, given: Container[str]) -> bool:
        """Whether an activation is a left-out input again, or ids that may be cut from one."""
        if self._keeps_inputs:
            return False
        are_ids = role is Role.INPUT and dtype_named(snapshot.tensor.dtype).is_exact
        return are_ids or snapshot.checksum in given

    def settings(self, settings: Settings) -> Settings:
        """A call's settings, without any list among its arguments that may be its input."""
        if self._keeps_inputs:
            return settings
        lists = {k for k, x in settings.items() if k.startswith(ARGUMENT) and isinstance(x, list)}
        return {key: value for key, value in settings.items() if key not in lists}

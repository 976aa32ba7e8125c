"""Writes the operations that recorded tensors descend from."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import count
from typing import Any

from tracediff.capture.calls.describe import original_path
from tracediff.capture.operations.node import Node, NodePosition, Position
from tracediff.capture.operations.source_text import SourceFile
from tracediff.capture.recorder import UnreadableError
from tracediff.trace.dtypes import HostTensor, dtype_named
from tracediff.trace.free_text import concealed_settings
from tracediff.trace.operations import LARGEST_WHOLE, BlockBuilder, Shape, sample_index
from tracediff.trace.writer import TraceWriter

_BLOCK_BYTES = 4 << 20


@dataclass(frozen=True)
class Sent:
    """An operation on its way to the trace. `value` is its sample."""

    node: Node
    operands: Sequence[Node | None]
    value: Any


def sent(wanted: Iterable[Node | None], most: int) -> list[Sent]:
    """These nodes, and for each the `most` nearest behind it, with operands before their users."""
    found: dict[Node, None] = {}
    for start in wanted:
        if start is None or start.is_sent or start in found:
            continue
        nearest, found[start] = [start], None
        for node in nearest:
            for operand in node.operands if len(nearest) < most else ():
                if operand and not (operand.is_sent or operand in found):
                    nearest.append(operand)
                    found[operand] = None
    ordered = [Sent(n, n.operands, n.sample) for n in sorted(found, key=lambda n: n.number)]
    for node in found:
        node.is_sent, node.operands, node.sample, node.depth = True, (), None, 0
    return ordered


class OperationLog:
    def __init__(
        self, writer: TraceWriter, to_host: Callable[[Any], HostTensor], *, keeps_inputs: bool
    ) -> None:
        self._keeps_inputs = keeps_inputs
        self._writer = writer
        self._to_host = to_host
        self._block = BlockBuilder()
        self._ids = count()
        self._lines: dict[Position, int] = {}
        self._line_ids = count()
        self._statement = cache(self._write_statement)
        self._source = lru_cache(32)(SourceFile)

    def add(self, operations: Iterable[Sent], *, with_samples: bool = True) -> None:
        for item in operations:
            node = item.node
            is_shown = not self._is_left_out(item)
            shape, sample = self._sample(item) if with_samples and is_shown else (node.shape, None)
            operands = [operand and operand.id for operand in item.operands]
            node.id, lines = next(self._ids), list(map(self.line, node.positions))
            scalars = concealed_settings(node.scalars)
            if not is_shown:  # A short tensor is often made from a list.
                scalars = {key: x for key, x in scalars.items() if not isinstance(x, list)}
            fields = node.id, node.name, operands, scalars, lines, shape, node.dtype
            self._block.add(fields, sample)
        if len(self._block) > _BLOCK_BYTES:
            self.flush()

    def flush(self) -> None:
        block, self._block = self._block, BlockBuilder()
        if block:
            self._writer.add_operations(block.bits())

    def _is_left_out(self, item: Sent) -> bool:
        """Without the inputs, so are all whole numbers, of which any may be token ids."""
        node, operands = item.node, item.operands
        if node.is_left_out is None:
            node.is_left_out = bool(operands) and all(x and x.is_left_out for x in operands)
        return node.is_left_out or (not self._keeps_inputs and dtype_named(node.dtype).is_exact)

    def _sample(self, item: Sent) -> tuple[Shape, HostTensor | None]:
        shape = item.node.shape
        with suppress(UnreadableError):
            sample = None if item.value is None else self._to_host(item.value)
            if sample is None or sample.dtype != item.node.dtype:
                return shape, None
            if sample.bits.ndim == len(shape):
                return shape, sample
            if math.prod(shape) <= LARGEST_WHOLE:  # Under vmap the program saw one example.
                shape = sample.bits.shape
                return shape, replace(sample, bits=sample.bits[sample_index(shape)])
        return shape, None

    def line(self, position: Position) -> int:
        """The id of a position's statement, which is written when it is first asked for."""
        if position not in self._lines and isinstance(position, NodePosition):
            self._lines[position] = next(self._line_ids)
            self._writer.add_line(self._lines[position], *position, ())
        elif position not in self._lines:
            source = self._source(position[0])
            start = source.start(position[1])
            reads = [(position[0], number) for number in source.definitions(start)]
            self._lines[position] = self._statement(
                (position[0], start), tuple(map(self._statement, reads))
            )
        return self._lines[position]

    def _write_statement(self, position: tuple[str, int], reads: tuple[int, ...] = ()) -> int:
        (file, line), id = position, next(self._line_ids)
        source = self._source(file)
        self._writer.add_line(id, original_path(file), source.start(line), source.text(line), reads)
        return id

"""Finds what a program makes of its models' outputs, and then neither uses nor names."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from tracediff.capture.operations.node import Node
from tracediff.trace.operation_names import COPIES, MOVES

_MOST_VALUES = 256
_LARGEST, _LARGEST_BETWEEN_RUNS = 1 << 24, 1 << 16
"""Elements. Holding more would keep the program from freeing its memory."""


@dataclass
class LastValue:
    node: Node
    step: int
    value: Any
    is_on_host: bool = False


class LastValues:
    """A value counts until some computation uses it, which is known only at the program's end."""

    def __init__(self) -> None:
        self._unused: dict[Node, LastValue] = {}

    def add(self, node: Node, step: int, value: Callable[[], Any]) -> None:
        if prod(node.shape) <= _LARGEST and not _is_copy_of_output(node):
            self._unused[node] = LastValue(node, step, value())
            if len(self._unused) > _MOST_VALUES:
                del self._unused[next(iter(self._unused))]

    def use(self, nodes: Iterable[Node | None]) -> None:
        """To compute with a slice or a copy is to use what it was taken from."""
        pending = list(nodes)
        while pending and self._unused:
            if (node := pending.pop()) and node.follows_model:
                self._unused.pop(node, None)
                pending += node.operands[:1] if node.name in MOVES else ()

    def drop(self, node: Node) -> None:
        """It is recorded under a name."""
        self._unused.pop(node, None)

    def release(self, to_host: Callable[[Any], Any]) -> None:
        """Let go of the program's memory, of which even a small view may hold a great deal."""
        for node, last in list(self._unused.items()):
            if not last.is_on_host:
                is_small = prod(node.shape) <= _LARGEST_BETWEEN_RUNS
                last.value, last.is_on_host = to_host(last.value) if is_small else None, True
                if last.value is None:
                    del self._unused[node]

    def taken(self, to_host: Callable[[Any], Any]) -> list[LastValue]:
        """All that there are, on the host."""
        unused, self._unused = self._unused.values(), {}
        for last in (last for last in unused if not last.is_on_host):
            last.value = to_host(last.value)
        return [last for last in unused if last.value is not None]


def _is_copy_of_output(node: Node | None) -> bool:
    while node and node.name in COPIES and len(node.operands) == 1:
        node = node.operands[0]
    return bool(node and node.is_sent)

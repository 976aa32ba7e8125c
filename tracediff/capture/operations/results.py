"""Finds a program's results: what it makes of its models' outputs, and then computes no more of."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from tracediff.capture.calls.scopes import Scope
from tracediff.capture.operations.node import Makers, Node
from tracediff.trace.operation_names import COPIES, MOVES

LARGEST = 1 << 24
_MOST_RESULTS = 256
_LARGEST_BETWEEN_RUNS = 1 << 16
"""Elements that a result may have, and still be kept when another run of a model begins."""


@dataclass
class Result:
    node: Node
    step: int
    value: Any
    is_on_host: bool = False
    name: str = ""


class Results:
    """A value counts until some computation uses it, which is known only at the program's end."""

    def __init__(self) -> None:
        self._unused: dict[Node, Result] = {}

    def add(self, result: Result) -> None:
        if _is_copy_of_output(result.node):
            return
        self._unused[result.node] = result
        if len(self._unused) > _MOST_RESULTS:
            del self._unused[next(iter(self._unused))]

    def use(self, nodes: Iterable[Node | None]) -> None:
        """To compute with a slice or a copy is to use what it was taken from."""
        pending = list(nodes)
        while pending and self._unused:
            if (node := pending.pop()) and node.follows_model:
                self._unused.pop(node, None)
                pending += node.operands[:1] if node.name in MOVES else ()

    def release(self, to_host: Callable[[Any], Any]) -> None:
        """Let go of the program's memory, of which even a small view may hold a great deal."""
        for node, result in list(self._unused.items()):
            if not result.is_on_host:
                is_small = prod(node.shape) <= _LARGEST_BETWEEN_RUNS
                result.value, result.is_on_host = to_host(result.value) if is_small else None, True
                if result.value is None:
                    del self._unused[node]

    def at_the_end(
        self, makers: Makers, scopes: Iterable[Scope], to_host: Callable[[Any], Any]
    ) -> list[Result]:
        """Each is on the host, and has the name of the variable that holds it, if one does."""
        unused, self._unused = self._unused, {}
        for name, value in (item for scope in scopes for item in scope.variables.items()):
            if (node := makers.get(value)) in unused:
                unused[node].name = unused[node].name or name
        for result in (result for result in unused.values() if not result.is_on_host):
            result.value = to_host(result.value)
        return [result for result in unused.values() if result.value is not None]


def _is_copy_of_output(node: Node | None) -> bool:
    while node and node.name in COPIES and len(node.operands) == 1:
        node = node.operands[0]
    return bool(node and node.is_sent)

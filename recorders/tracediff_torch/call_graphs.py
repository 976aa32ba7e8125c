"""Watches the gradients that one call hands to its inputs, by hooks on the nodes that it made.

A stand-in for each input would be simpler, but autograd would then add in another order.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge


class CallGraph:
    """It is made just before the call."""

    def __init__(self, inputs: Sequence[Any], receivers: Sequence[Callable[[Any], Any]]) -> None:
        self._first = torch.autograd._get_sequence_nr()
        self._inputs: dict[tuple[Any, int], tuple[Callable[[], Any], Callable[[Any], Any]]] = {}
        self._sums: dict[tuple[Any, int], Any] | None = None
        for tensor, receive in zip(inputs, receivers, strict=True):
            if torch.is_grad_enabled() and tensor.requires_grad and not tensor.is_nested:
                edge = get_gradient_edge(tensor)
                zeros = partial(torch.zeros, tensor.shape, dtype=tensor.dtype)
                self._inputs[edge.node, edge.output_nr] = zeros, receive

    def watch(self, results: Sequence[Any]) -> None:
        for node in self._nodes(results) if self._inputs else ():
            edges = {n: edge for n, edge in enumerate(node.next_functions) if edge in self._inputs}
            node.register_hook(partial(self._add, edges))

    def _nodes(self, results: Sequence[Any]) -> Iterator[Any]:
        found: list[Any] = [getattr(result, "grad_fn", None) for result in results]
        seen = {None, *(node for node, _ in self._inputs)}
        while found:
            if (node := found.pop()) not in seen and node._sequence_nr() >= self._first:
                seen.add(node)
                found += [earlier for earlier, _ in node.next_functions]
                yield from [node] if node.next_functions else ()

    def _add(self, edges: dict[int, Any], gradients: Sequence[Any], _: object) -> None:
        if self._sums is None:
            self._sums = {edge: None for edge in self._inputs if _is_wanted(edge[0])}
            torch.autograd.Variable._execution_engine.queue_callback(self._deliver)
        for place, edge in edges.items():
            if edge in self._sums and (part := gradients[place]) is not None:
                earlier = self._sums[edge]
                self._sums[edge] = (
                    part.detach().clone() if earlier is None else earlier + part.detach()
                )

    def _deliver(self) -> None:
        """An input that the backward pass leaves out has a gradient of zero."""
        sums, self._sums = self._sums or {}, None
        for edge, total in sums.items():
            zeros, receive = self._inputs[edge]
            receive(zeros() if total is None else total)


def _is_wanted(node: Any) -> bool:
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # It raises for a leaf that `torch.autograd.grad` was asked about.
        return True

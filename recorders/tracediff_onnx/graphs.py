"""An ONNX graph, with its constants taken out as arrays."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import onnx
from onnx import helper, inliner, numpy_helper

from tracediff.recorder import Array

_LARGEST_INLINE = 1024


class Graph:
    def __init__(self, proto: Any, model: Any, outer: "Graph | None" = None) -> None:
        """Empties the large initializers of a model's main graph, which a session is then given."""
        self.proto, self.model = proto, model
        self.nodes = _in_order(proto)
        own = {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.initializer}
        self.constants: ChainMap[str, Array] = (
            outer.constants.new_child(own) if outer else ChainMap(own)
        )
        self.initializers: ChainMap[str, Any] = ChainMap(
            {tensor.name: tensor for tensor in proto.initializer},
            *(outer.initializers.maps if outer else ()),
        )
        for tensor in () if outer else proto.initializer:
            is_packed = len(tensor.raw_data) != own[tensor.name].nbytes
            if len(tensor.raw_data) > _LARGEST_INLINE and not is_packed:
                onnx.external_data_helper.set_external_data(tensor, "memory")
                tensor.ClearField("raw_data")

    @classmethod
    def of(cls, model: Any) -> "Graph":
        graph = cls(model.graph, model)
        if model.functions:  # Only now is a large model small enough to be copied.
            flat = inliner.inline_local_functions(model)
            graph.proto, graph.model, graph.nodes = flat.graph, flat, _in_order(flat.graph)
        return graph

    @cached_property
    def makers(self) -> Mapping[str, Any]:
        return {name: node for node in self.nodes for name in writes(node)}

    @cached_property
    def users(self) -> Mapping[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for node in self.nodes:
            for name in reads(node):
                found.setdefault(name, []).append(node)
        return found


def attributes_of(node: Any) -> dict[str, Any]:
    values = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    return {k: x.decode(errors="replace") if isinstance(x, bytes) else x for k, x in values.items()}


def subgraphs(node: Any) -> dict[str, Any]:
    return {item.name: item.g for item in node.attribute if item.HasField("g")}


def writes(node: Any) -> Iterator[str]:
    """Its outputs, less the optional ones that it leaves out."""
    return filter(None, node.output)


def reads(node: Any) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from around them."""
    yield from filter(None, node.input)
    for graph in subgraphs(node).values():
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = (name for inner in graph.node for name in reads(inner))
        yield from (name for name in (*used, *(x.name for x in graph.output)) if name not in own)


def _in_order(graph: Any) -> list[Any]:
    """The standard asks for each node to follow its inputs, but the runtime does not."""
    nodes = list(graph.node)
    makers = {name: place for place, node in enumerate(nodes) for name in node.output}
    placed: dict[int, None] = {}
    pending = list(reversed(range(len(nodes))))
    while pending:
        place = pending.pop()
        sources = (makers[name] for name in reads(nodes[place]) if name in makers)
        if missing := [source for source in sources if source not in placed]:
            pending += [place, *missing]
        else:
            placed.setdefault(place)
    return [nodes[place] for place in placed]

"""Writes a copy of a model that has only its first layers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from tracediff.recorder import TracediffError, check_layers
from tracediff_onnx.graphs import reads

_NUMBER = re.compile(r"(?<=[A-Za-z_]\.)\d+(?=/)")
"""That of a layer, in a name such as `/model/layers.3/mlp/Mul_output_0`."""
_OF_CACHE = re.compile(r"(?:present|past_key_values)\.(\d+)\.")


def with_first_layers(file: Path, layers: int, folder: Path) -> Path:
    model = onnx.load(file, load_external_data=False)
    graph = model.graph
    sizes = Counter(int(found[0]) for node in graph.node if (found := _NUMBER.search(node.name)))
    if not sizes:
        raise TracediffError(f"the nodes of {file} are not named by layer. Leave out --layers.")
    # A final norm may have a number too.
    count = 1 + max(number for number, size in sizes.items() if 2 * size > sizes[1 % len(sizes)])
    check_layers(layers, count)
    every = list(_bypassing(graph.node, count - 1, layers - 1) if layers < count else graph.node)
    outputs = [x for x in graph.output if not (n := _OF_CACHE.match(x.name)) or int(n[1]) < layers]
    needed, nodes = {output.name for output in outputs}, []
    for node in reversed(every):
        if needed.intersection(node.output):
            needed.update(reads(node))
            nodes.append(node)
    if any(layers <= _layer_of(node.name) < count for node in nodes):
        raise TracediffError(f"the layers of {file} cannot be told apart. Leave out --layers.")
    inputs, weights = (
        [x for x in some if x.name in needed] for some in (graph.input, graph.initializer)
    )
    graph.CopyFrom(onnx.helper.make_graph(nodes[::-1], graph.name, inputs, outputs, weights))
    onnx.load_external_data_for_model(model, str(file.resolve().parent))
    onnx.save(model, folder / file.name, save_as_external_data=True, location=f"{file.name}_data")
    return folder / file.name


def _layer_of(name: str) -> int:
    return int(found[0]) if (found := _NUMBER.search(name)) else -1


def _bypassing(nodes: Sequence[Any], last: int, kept: int) -> Iterator[Any]:
    """The nodes, where each of the last layer only hands on what its namesake in `kept` made."""
    by_name = {node.name: node for node in nodes}
    for node in nodes:
        twin = by_name.get(_NUMBER.sub(str(kept), node.name, count=1))
        if _layer_of(node.name) == last and twin:
            values = zip(twin.output, node.output, strict=False)
            yield from (onnx.helper.make_node("Identity", [a], [b]) for a, b in values if a and b)
        else:
            yield node

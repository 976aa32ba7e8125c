"""Joins the snapshots of one graph into nodes and values."""

import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tracediff.recorder import GraphNode, Value
from tracediff_ggml.files import StoredWeight, bits_of
from tracediff_ggml.snapshots import PLAIN_TYPES, Snapshot

_OPERATIONS = {
    "MUL_MAT": "matmul",
    "MUL_MAT_ID": "matmul",
    "GET_ROWS": "index",
    "SET_ROWS": "copy",
    "CONT": "copy",
    "CPY": "copy",
    "SCALE": "mul",
    "NORM": "layer_norm",
    "SOFT_MAX": "softmax",
    "FLASH_ATTN_EXT": "scaled_dot_product_attention",
}
_PARAMETERS = {
    **dict.fromkeys(["NORM", "RMS_NORM", "L2_NORM"], ("f", "eps")),
    "SCALE": ("ff", "scale bias"),
    "CLAMP": ("ff", "min max"),
    "SOFT_MAX": ("ff", "scale max_bias"),
    "FLASH_ATTN_EXT": ("fff", "scale max_bias softcap"),
    "ROPE": ("4xii8xffff", "dims mode freq_base freq_scale ext_factor attn_factor"),
}
"""How each operation packs its own, and their names."""
_PRODUCTS = {"MUL_MAT": 0, "MUL_MAT_ID": 0, "FLASH_ATTN_EXT": 1}
"""The operand whose type decides how the other is rounded."""
_FROM_A_TABLE = ("GELU", "GELU_QUICK", "GEGLU", "GEGLU_QUICK")
"""The CPU looks these up by their input, rounded to float16."""
_COPY_ON_DEVICE = re.compile(r"\w+#(.*)#\d+")


class Graph:
    def __init__(
        self, snapshots: Sequence[Snapshot], weight_of: Callable[[Snapshot], StoredWeight | None]
    ) -> None:
        self.nodes: list[GraphNode] = []
        self.inputs: list[Value] = []
        self._weight_of = weight_of
        self._latest: dict[int, tuple[Snapshot, Value]] = {}
        self._named: dict[str, Value] = {}
        self._weights_behind: dict[Value, Value] = {}
        for snapshot in snapshots:
            (self._add_leaf if snapshot.tensor.is_leaf else self._add_node)(snapshot)

    def leading_to(self, result: Value) -> list[GraphNode]:
        """A graph also has nodes for other ways to be run, which hold junk."""
        needed, found = {result}, []
        for node in reversed(self.nodes):
            if node.outputs[0] in needed:
                needed.update(node.inputs)
                found.append(node)
        return found[::-1]

    def _add_leaf(self, leaf: Snapshot) -> None:
        known = self._latest.get(leaf.address)
        if known and known[0].name == leaf.name:
            return
        copy = _COPY_ON_DEVICE.fullmatch(leaf.name)
        if copy and copy[1] in self._named:
            self._latest[leaf.address] = leaf, self._named[copy[1]]
            return
        named = leaf
        if copy:
            named = replace(leaf, tensor=type(leaf.tensor).from_buffer_copy(leaf.tensor))
            named.tensor.name = copy[1].encode()
        if weight := self._weight_of(named):
            value = Value(named.name, weight, is_constant=True)
            self._weights_behind[value] = value
        else:
            value = Value(named.name, leaf.values())
            self.inputs += [value] * leaf.tensor.is_input
        self._latest[leaf.address] = leaf, value

    def _add_node(self, seen: Snapshot) -> None:
        sources = [self._latest[x] for x in seen.tensor.sources if x in self._latest]
        inputs = [value for _, value in sources]
        result = Value(seen.name, seen.values(), all(value.is_constant for value in inputs))
        weights = [self._weights_behind[x] for x in inputs if x in self._weights_behind]
        if result.is_constant and weights:
            self._weights_behind[result] = weights.pop()
        node = GraphNode(
            number=len(self.nodes) + 1,
            name=seen.name,
            type=seen.operation,
            operation=_OPERATIONS.get(seen.operation, seen.operation.lower()),
            inputs=inputs,
            outputs=[result],
            attributes=_attributes(seen),
            weights={weight.name: weight for weight in weights},
        )
        if seen.operation in _PRODUCTS:
            node = _with_rounding(node, sources[_PRODUCTS[seen.operation]][0].type, seen)
        elif seen.operation in _FROM_A_TABLE:
            node = replace(node, precision="float16")
        self.nodes.append(node)
        self._latest[seen.address], self._named[seen.name] = (seen, result), result
        # Whatever reads a cache from now on depends on what was written to it.
        if seen.operation in ("SET_ROWS", "CPY") and seen.tensor.view_of in self._latest:
            self._latest[seen.tensor.view_of] = self._latest[seen.tensor.view_of][0], result


def _attributes(seen: Snapshot) -> dict[str, Any]:
    layout, names = _PARAMETERS.get(seen.operation, ("", ""))
    numbers = struct.unpack_from(layout, seen.tensor.parameters)
    return {name: x for name, x in zip(names.split(), numbers, strict=True) if x or name == "mode"}


def _with_rounding(node: GraphNode, operand_type: str, seen: Snapshot) -> GraphNode:
    """Every activation says float32, but a product first rounds it as its weight or cache is."""
    precision = PLAIN_TYPES.get(operand_type, "")
    # Flash attention sums in half precision, and a GPU's products take their operands so.
    if precision != "bfloat16" and (seen.operation == "FLASH_ATTN_EXT" or not seen.is_on_host):
        precision = "float16"
    if operand_type in PLAIN_TYPES or not operand_type:
        return replace(node, precision=precision)
    is_cache = not node.weights
    block = 32 if operand_type[-1].isdigit() else 256
    bits = bits_of(operand_type) if is_cache else 8
    return replace(node, precision=precision, quantizes=(bits, block))

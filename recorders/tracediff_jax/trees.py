"""The arrays in a pytree, under dotted paths."""

from collections.abc import Callable, Iterator, Mapping
from operator import is_
from typing import Any

import jax
import numpy as np

from tracediff.recorder import Leaf, dotted, is_a

BARE = "argument.0"
"""The name of parameters that are one array and no tree."""


def is_array(value: Any) -> bool:
    """Random keys do not count: two correct runs need not share them."""
    if not is_a(value, (np.ndarray, jax.Array, jax.core.Tracer)):
        return False
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSUT" and value.dtype != jax.dtypes.float0
    return isinstance(value, jax.Array) and not jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.extended
    )


def nodes_in(tree: Any, is_leaf: Callable[[Any], bool]) -> Iterator[Leaf]:
    """The leaves of a tree, which stops at the nodes that `is_leaf` picks."""
    for keys, node in jax.tree_util.tree_leaves_with_path(tree, is_leaf):
        yield Leaf(jax.tree_util.keystr(keys, simple=True, separator="."), node)


def arrays_in(tree: Any) -> list[Leaf]:
    """Flax's boxes around arrays add nothing to a path."""
    found = []
    for node in nodes_in(tree, _is_box):
        if _is_box(node.value):
            inside = arrays_in(jax.tree.leaves(node.value))
            slots = [""] if len(inside) == 1 else [leaf.slot for leaf in inside]
            found += [
                Leaf(dotted(node.slot, slot), leaf.value)
                for slot, leaf in zip(slots, inside, strict=True)
            ]
        elif is_array(node.value):
            found.append(node)
    return found


def parameters_in(tree: Any) -> list[Leaf]:
    return [Leaf(leaf.slot or BARE, leaf.value) for leaf in arrays_in(tree)]


def replace_arrays(tree: Any, replacements: Mapping[int, Any]) -> Any:
    """Rebuilds only what holds a replaced array, so that other objects keep their identity."""
    if id(tree) in replacements:
        return replacements[id(tree)]
    children, structure = jax.tree_util.tree_flatten(tree, lambda node: node is not tree)
    if len(children) == 1 and children[0] is tree:
        return tree
    rebuilt = [replace_arrays(child, replacements) for child in children]
    return tree if all(map(is_, rebuilt, children)) else structure.unflatten(rebuilt)


def _is_box(node: object) -> bool:
    # By name, because a program that uses no Flax must not import it.
    return any(
        base.__module__.startswith("flax.") and base.__name__ in ("Variable", "AxisMetadata")
        for base in type(node).__mro__
    )

"""Runs a module on variants of its input, which show a wrong eps, clamp or cap."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tracediff.capture.injector import Invocation
from tracediff.capture.objects import attributes_of
from tracediff.capture.recorder import Tensors
from tracediff.capture.session import Session
from tracediff.capture.tensors.leaves import Leaf, find_leaves
from tracediff.replay.feeds import Feed
from tracediff.trace.dtypes import Array

# Exact, or one correctly rounded sum, so that every machine makes the same bits.
VARIANTS: Mapping[str, Callable[[Array], Array]] = {
    "small": lambda x: x * np.float32(2**-10),
    "large": lambda x: x * np.float32(2**4),
    "shifted": lambda x: x + np.float32(4),
}


def stressed(
    session: Session, call: Invocation, tensors: Tensors, main: Any, feed: Feed
) -> Iterator[Leaf]:
    """The module's main result for each variant. Each run has its own caches and buffers."""
    for name, vary in VARIANTS.items():
        varied = tensors.substitute(main, vary(feed.values), feed.where)
        args, kwargs = _copied(session, call, {id(main): varied})
        result = call.kind.replica(call.module)(*args, **kwargs)
        leaves = find_leaves(result, session.is_tensor, is_module=call.kind.is_module)
        if first := next((leaf for leaf in leaves if not leaf.cached), None):
            yield Leaf(name, first.value)


def _copied(session: Session, call: Invocation, replacements: dict[int, Any]) -> Any:
    arguments = call.args, call.kwargs
    leaves = find_leaves(
        arguments, session.is_tensor, is_module=call.kind.is_module, contents=attributes_of
    )
    copies = {
        id(leaf.value): tensors.copy(leaf.value)
        for leaf in leaves
        if (tensors := session.framework_of(leaf.value))
    }
    return copy.deepcopy(arguments, copies | replacements)

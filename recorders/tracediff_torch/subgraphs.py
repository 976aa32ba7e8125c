"""Where the compiler lets a hook append to a list. Most subgraphs allow no side effects."""

from collections.abc import Callable
from typing import Any

import torch

from tracediff.recorder import Session

_SURVIVE_A_BREAK = ("checkpoint", "autograd")
"""The operators that the compiler can leave to run eagerly, where they are then recorded."""

skipped: set[str] = set()
"""The operators in which calls were passed over, until a recording has noted them."""


def open_checkpoints(session: Session) -> None:
    """Under fullgraph=True the program has no side effects of its own that this could change."""
    from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

    def trace(original: Callable[..., Any], variable: Any, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        variable.allow_side_effects = getattr(variable, "allow_side_effects", False) or _is_whole()

    session.patches.wrap(CheckpointHigherOrderVariable, "__init__", trace)


def may_append() -> bool:
    """The compiler runs this while it traces, and takes the answer for a constant."""
    tracer = _translator().output.current_tracer
    while tracer.parent is not None:
        operator = str(tracer.source_target)
        can_break = not _is_whole() and any(name in operator.lower() for name in _SURVIVE_A_BREAK)
        if not (getattr(tracer, "allow_side_effects_in_hop", False) or can_break):
            skipped.add(operator)
            return False
        tracer = tracer.parent
    return True


# What torch.compiler.assume_constant_result does, without importing the compiler.
may_append._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_whole() -> bool:
    translator = _translator().output.current_tx
    return bool(translator.one_graph or getattr(translator, "error_on_graph_break", False))


def _translator() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()

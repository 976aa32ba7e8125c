"""Everything that is hooked once mlx.core is imported."""

from tracediff.recorder import Session
from tracediff_mlx.compiled import hook_compile
from tracediff_mlx.gradients import hook_gradients
from tracediff_mlx.operations import hook_operations
from tracediff_mlx.tensors import MlxTensors


def install(session: Session) -> None:
    tensors = MlxTensors()
    session.add_framework(tensors)
    hook_compile(session)
    hook_gradients(session)
    if session.operations.are_recorded:
        hook_operations(session, tensors)

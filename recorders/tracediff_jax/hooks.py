"""Everything that is hooked once jax is imported."""

from functools import partial

import jax

from tracediff.recorder import Session
from tracediff_jax.callbacks import allow_callbacks_in_derivatives, keep_cpu_platform
from tracediff_jax.exports import hook_exports
from tracediff_jax.gradients import hook_gradients
from tracediff_jax.operations import hook_operations
from tracediff_jax.randomness import hook_draws
from tracediff_jax.tensors import JaxTensors


def install(session: Session) -> None:
    if session.is_replay:
        _run_eagerly_while_fed(session)
    else:
        _compile_anew(session)
    keep_cpu_platform()
    allow_callbacks_in_derivatives(session.patches)
    tensors = JaxTensors(session)
    session.add_framework(tensors)
    session.calls.weight_listeners.append(session.functional.remember)
    hook_gradients(session)
    hook_exports(session)
    hook_draws(session, tensors)
    if session.operations.are_recorded or session.arithmetic.is_changed:
        hook_operations(session, tensors)


def _compile_anew(session: Session) -> None:
    """Code compiled before has no callbacks in it, and code compiled now must not keep them."""
    jax.clear_caches()
    session.patches.on_undo(jax.clear_caches)


def _run_eagerly_while_fed(session: Session) -> None:
    restore = partial(jax.config.update, "jax_disable_jit", jax.config.jax_disable_jit)
    jax.config.update("jax_disable_jit", True)
    session.patches.on_undo(restore)

    def on_step(number: int) -> None:
        if number == max(steps.stop for steps in session.options.full_steps):
            restore()
            _compile_anew(session)

    session.training.on_step(on_step)

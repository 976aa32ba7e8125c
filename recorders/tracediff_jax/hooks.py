"""Everything that is hooked once jax is imported."""

import jax

from tracediff.capture.session import Session
from tracediff_jax.callbacks import allow_callbacks_in_derivatives
from tracediff_jax.gradients import hook_gradients
from tracediff_jax.randomness import hook_draws
from tracediff_jax.tensors import JaxTensors


def install(session: Session) -> None:
    # Code compiled before has no callbacks in it, and code compiled now must not keep them.
    jax.clear_caches()
    session.patches.on_undo(jax.clear_caches)
    allow_callbacks_in_derivatives(session.patches)
    session.add_framework(JaxTensors(session))
    session.calls.weight_listeners.append(session.functional.remember)
    hook_gradients(session)
    hook_draws(session)

"""Records each update by an optax optimizer, whenever that optimizer was built."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import jax
import optax

from tracediff.capture.session import Session
from tracediff_jax.optimizer_settings import describe
from tracediff_jax.optimizer_state import named_state
from tracediff_jax.trees import parameters_in
from tracediff_jax.updates import hook_apply_updates, optimizing


def install(session: Session) -> None:
    training, functional = session.training, session.functional
    postponed: list[list[Callable[[], None]]] = []

    def report(update: Callable[..., Any], gradients: Any, before: Any, after: Any) -> None:
        leaves = parameters_in(gradients)
        named = functional.named(leaves)
        training.accumulated(named)
        # Clipping on its own is a transformation too, but no optimizer.
        if groups := describe(update, before, after):
            names = [weight.name for weight in named] if len(groups) == 1 else []
            for optimizer, settings in groups:
                training.optimized(optimizer, settings, names)
            training.state(list(named_state(functional, leaves, after)))

    @cache  # So that `jax.jit(optimizer.update)` is compiled once.
    def recorded(update: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(update)
        def run(updates: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            if optimizing.now or not session.is_open:
                return update(updates, state, *args, **kwargs)
            waiting = len(postponed)
            with optimizing.inside():
                result = update(updates, state, *args, **kwargs)
            reporting = partial(report, update, updates, state, result[1])
            if waiting:
                postponed[-1].append(reporting)
            else:
                reporting()
            return result

        return run

    def update_of(transformation: Any) -> Any:
        update = transformation[1]
        # MultiSteps is hooked as a class, and must see the optimizer inside it run.
        gathers = isinstance(getattr(update, "__self__", None), optax.MultiSteps)
        return update if optimizing.now or gathers else recorded(update)

    def gather(original: Callable[..., Any], steps: Any, *args: Any, **kwargs: Any) -> Any:
        """MultiSteps runs its optimizer at every call, and keeps the result of every few."""
        postponed.append([])
        try:
            result = original(steps, *args, **kwargs)
        finally:
            reports = postponed.pop()
        for reporting in reports:
            jax.lax.cond(steps.has_updated(result[1]), reporting, training.held)
        return result

    session.patches.set(optax.GradientTransformation, "update", property(update_of))
    session.patches.wrap(optax.MultiSteps, "update", gather)
    hook_apply_updates(session, optax)

"""Records each update by an optax optimizer, whenever that optimizer was built."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import jax
import optax

from tracediff.recorder import Replacements, Session
from tracediff_jax.optimizer_settings import accumulator_in, describe
from tracediff_jax.optimizer_state import named_state
from tracediff_jax.trees import parameters_in
from tracediff_jax.updates import hook_apply_updates, optimizing, starting_from_given


def install(session: Session) -> None:
    def run(
        own: Any, update: Callable[..., Any], /, updates: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """`update` runs the optimizer's `own` function."""
        if optimizing.now or not session.is_open:
            return update(updates, state, *args, **kwargs)
        args, kwargs = starting_from_given(session, args, kwargs)
        with optimizing.inside(), session.unobserved:
            result = update(updates, state, *args, **kwargs)
        steps = accumulator_in(own)
        report = _report if steps is None else partial(_report_if_gathered, steps)
        return session.replaced(result, report(session, own, updates, state, result[1]))

    @cache  # So that `jax.jit(optimizer.update)` is compiled once.
    def recorded(update: Callable[..., Any]) -> Callable[..., Any]:
        hook = partial(run, update)
        return wraps(update)(
            lambda *args, **kwargs: session.guard.call(hook, update, *args, **kwargs)
        )

    def update_of(transformation: Any) -> Any:
        return transformation[1] if optimizing.now else recorded(transformation[1])

    def gather(original: Callable[..., Any], steps: Any, *args: Any, **kwargs: Any) -> Any:
        return run(steps, partial(original, steps), *args, **kwargs)

    session.patches.set(optax.GradientTransformation, "update", property(update_of))
    session.patches.wrap(optax.MultiSteps, "update", gather)
    hook_apply_updates(session, optax)


def _report(session: Session, update: Any, gradients: Any, before: Any, after: Any) -> Replacements:
    leaves = parameters_in(gradients)
    named = session.functional.named(leaves)
    session.training.accumulated(named)
    # Clipping on its own is a transformation too, but no optimizer.
    if groups := describe(update, before, after):
        names = [weight.name for weight in named] if len(groups) == 1 else []
        for optimizer, settings in groups:
            session.training.optimized(optimizer, settings, names)
        return session.training.state(list(named_state(session.functional, leaves, after)))
    return {}


def _report_if_gathered(
    steps: Any, session: Session, update: Any, gradients: Any, before: Any, after: Any
) -> Replacements:
    """MultiSteps gathers gradients over several calls, and updates only at the last of them."""

    def is_gathering(node: object) -> bool:
        return isinstance(node, optax.MultiStepsState)

    def gathering(state: Any) -> Any:
        return next(filter(is_gathering, jax.tree.leaves(state, is_gathering)))

    def inner(node: Any) -> Any:
        return node.inner_opt_state if is_gathering(node) else node

    old, new = gathering(before), gathering(after)

    def report() -> None:
        total = gradients
        if jax.tree.structure(gradients) == jax.tree.structure(old.acc_grads):
            add = partial(steps._acc_update, n_acc=old.mini_step)
            total = jax.tree.map(add, gradients, old.acc_grads)
        states = (jax.tree.map(inner, state, is_leaf=is_gathering) for state in (before, after))
        _report(session, update, total, *states)

    jax.lax.cond(new.gradient_step > old.gradient_step, report, session.training.held)
    return {}

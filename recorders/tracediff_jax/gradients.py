"""Records what jax.value_and_grad differentiates.

jax.grad and the gradient functions of NNX and Equinox all look that one up when they are built.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import jax

from tracediff.recorder import Leaf, Session, frames
from tracediff_jax.trees import parameters_in


def hook_gradients(session: Session) -> None:
    def build(
        original: Callable[..., Any],
        fun: Any,
        argnums: Any = 0,
        has_aux: bool = False,
        *more: Any,
        **options: Any,
    ) -> Any:
        plain = original(fun, argnums, has_aux, *more, **options)
        several = isinstance(argnums, Sequence)

        def variables(*args: Any, **_: Any) -> Sequence[Leaf]:
            return list(_leaves([args[n] for n in (argnums if several else [argnums])]))

        def loss_of(result: Any) -> Any:
            return result[0] if has_aux and isinstance(result, tuple | list) and result else result

        @wraps(plain)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            def transform(observed: Callable[..., Any]) -> tuple[Any, Iterator[Leaf]]:
                result = original(observed, argnums, has_aux, *more, **options)(*args, **kwargs)
                return result, _leaves(result[1] if several else [result[1]])

            if not session.is_open:
                return plain(*args, **kwargs)
            return session.functional.differentiate(fun, transform, variables, loss_of)

        return recorded

    session.patches.wrap(jax, "value_and_grad", build)
    session.patches.wrap(jax, "vjp", session.functional.vjp)


def _leaves(arguments: Sequence[Any]) -> Iterator[Leaf]:
    yield from parameters_in(arguments[0] if len(arguments) == 1 else arguments)


def check_for_unseen_gradient(session: Session) -> None:
    """Say so if the running code is being differentiated by a function that is not recorded."""
    names = (frame.f_code.co_name for frame in frames())
    if not session.functional.depth and "value_and_grad_f" in names:
        session.training.unseen_gradient_function()

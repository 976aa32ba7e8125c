"""Records what mx.grad and mx.value_and_grad differentiate. nn.value_and_grad uses the latter."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

import mlx.core as mx

from tracediff.recorder import Leaf, Session
from tracediff_mlx.tensors import arrays_in


def hook_gradients(session: Session) -> None:
    def hook(name: str, gradients_of: Callable[[Any], Any]) -> None:
        def build(
            original: Callable[..., Any], fun: Any, argnums: Any = None, argnames: Any = ()
        ) -> Any:
            plain = original(fun, argnums, argnames)  # Rejects bad arguments, as it always would.

            def variables(*args: Any, **kwargs: Any) -> Sequence[Leaf]:
                return list(_leaves(_differentiated(args, kwargs, argnums, argnames)))

            @wraps(fun)
            def recorded(*args: Any, **kwargs: Any) -> Any:
                def transform(observed: Callable[..., Any]) -> tuple[Any, Iterator[Leaf]]:
                    result = original(observed, argnums, argnames)(*args, **kwargs)
                    return result, _leaves(gradients_of(result))

                if not session.is_open:
                    return plain(*args, **kwargs)
                return session.functional.differentiate(fun, transform, variables, _loss)

            return recorded

        session.patches.wrap(mx, name, build)

    hook("value_and_grad", lambda result: result[1])
    hook("grad", lambda result: result)
    session.patches.wrap(mx, "vjp", session.functional.vjp)


def _differentiated(args: Sequence[Any], kwargs: Any, argnums: Any, argnames: Any) -> Any:
    """The differentiated arguments, arranged as MLX arranges their gradients."""
    names = [argnames] if isinstance(argnames, str) else list(argnames)
    if argnums is None:
        argnums = [] if names else [0]
    positions = [argnums] if isinstance(argnums, int) else sorted(argnums)
    positional = args[positions[0]] if len(positions) == 1 else [args[i] for i in positions]
    return (positional, {name: kwargs[name] for name in names}) if names else positional


def _leaves(tree: Any) -> Iterator[Leaf]:
    for leaf in arrays_in(tree):
        yield Leaf(leaf.slot or "argument.0", leaf.value)


def _loss(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) and result else result

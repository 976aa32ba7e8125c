"""Records every call of an equinox.Module."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import equinox
import jax
import jax.numpy as jnp

from tracediff.recorder import (
    Leaf,
    Modules,
    Place,
    Role,
    Session,
    Weight,
    dotted,
    hook_subclasses,
    is_a,
    walk,
)
from tracediff_jax.gradients import check_for_unseen_gradient
from tracediff_jax.trees import arrays_in, is_array, nodes_in, replace_arrays
from tracediff_jax.updates import hook_apply_updates


class EquinoxModules(Modules):
    immutable = True

    def is_module(self, value: object) -> bool:
        return is_a(value, equinox.Module) and not _is_plumbing(type(value))

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return ((n.slot, n.value) for n in self._parts(module) if self.is_module(n.value))

    def weights(self, module: Any) -> Iterable[tuple[str, Any, Role]]:
        # An index holds only the first value of a buffer. The current one is in a State.
        for part in () if _is_index(module) else self._parts(module):
            if is_array(part.value):
                trainable = jnp.issubdtype(part.value.dtype, jnp.inexact)
                yield part.slot, part.value, Role.PARAMETER if trainable else Role.BUFFER

    def attributes(self, module: Any) -> Mapping[str, Any]:
        return dict(vars(module))

    def assign(self, module: Any, replacements: Mapping[int, Any]) -> Callable[[], object]:
        undo = ExitStack()
        for _, owner in walk(self, module):
            for name, own in vars(owner).items():
                has_modules = any(self.is_module(n.value) for n in nodes_in(own, self.is_module))
                if not has_modules and (new := replace_arrays(own, replacements)) is not own:
                    object.__setattr__(owner, name, new)
                    undo.callback(object.__setattr__, owner, name, own)
        return undo.close

    def replica(self, module: Any) -> Callable[..., Any]:
        replica: Callable[..., Any] = jax.tree.map(lambda leaf: leaf, module)
        return replica

    def _parts(self, module: Any) -> Iterator[Leaf]:
        return nodes_in(module, lambda node: node is not module and self.is_module(node))


def install(session: Session) -> None:
    def around(record: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if session.calls.innermost is not None:
            return record(module, *args, **kwargs)
        check_for_unseen_gradient(session)
        # Read now, because a call uses its State up.
        before = _state_of(module, (args, kwargs))
        result = record(module, *args, **kwargs)
        if before:
            session.training.parameters(_buffers(session.calls.last_root, before))
            session.training.buffers(_buffers(session.calls.last_root, _state_of(module, result)))
        return result

    if session.options.no_dropout:
        session.patches.wrap(equinox.nn.Dropout, "__call__", lambda _, module, x, **__: x)
    hook_subclasses(session, EquinoxModules(), equinox.Module, around, skip=_is_plumbing)
    hook_apply_updates(session, equinox)


def _is_plumbing(cls: type) -> bool:
    """Equinox's transformations and bound methods are modules too."""
    return cls.__module__.startswith("equinox.") and not cls.__module__.startswith("equinox.nn.")


def _is_index(value: object) -> bool:
    return is_a(value, equinox.nn.StateIndex)


def _is_state(value: object) -> bool:
    return is_a(value, equinox.nn.State)


def _state_of(module: Any, values: Any) -> list[Leaf]:
    """What the State among some values holds for a module, under the paths of its indices."""
    states = [node.value for node in nodes_in(values, _is_state) if _is_state(node.value)]
    indices = [node for node in nodes_in(module, _is_index) if _is_index(node.value)]
    found = []
    for index in indices if states else ():
        try:
            arrays = arrays_in(states[0].get(index.value))
        except (KeyError, ValueError):
            continue  # The State is another model's, or is used up.
        found += [Leaf(dotted(index.slot, leaf.slot), leaf.value) for leaf in arrays]
    return found


def _buffers(place: Place, state: Iterable[Leaf]) -> list[Weight]:
    return [Weight(place.root, dotted(place.path, x.slot), x.value, Role.BUFFER) for x in state]

"""Records every call of a flax.nnx.Module."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from flax import nnx
from flax.nnx.nn import attention

from tracediff.recorder import (
    Modules,
    Role,
    Session,
    dotted,
    find_leaves,
    hook_subclasses,
    is_a,
    weights_in,
)
from tracediff_jax.gradients import check_for_unseen_gradient
from tracediff_jax.randomness import disable_attention_dropout
from tracediff_jax.trees import arrays_in, is_array

_NOT_WEIGHTS = (nnx.RngState, nnx.Cache, nnx.Intermediate, nnx.Perturbation)


class NnxModules(Modules):
    immutable = True  # Every transformation rebuilds the modules that it is given.

    def is_module(self, value: object) -> bool:
        return is_a(value, nnx.Module)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return ((leaf.slot, leaf.value) for leaf in find_leaves(_fields(module), self.is_module))

    def weights(self, module: Any) -> Iterable[tuple[str, Any, Role]]:
        for held in find_leaves(_fields(module), _holds_arrays, is_module=self.is_module):
            if not isinstance(held.value, _NOT_WEIGHTS):
                role = Role.PARAMETER if isinstance(held.value, nnx.Param) else Role.BUFFER
                for leaf in arrays_in(held.value):
                    yield dotted(held.slot, leaf.slot), leaf.value, role

    def attributes(self, module: Any) -> Mapping[str, Any]:
        return _fields(module)

    def assign(self, module: Any, replacements: Mapping[int, Any]) -> Callable[[], object]:
        # Buffers are left changed, since the call itself may update them.
        undo = ExitStack()
        for _, variable in nnx.iter_graph(module):
            if (
                isinstance(variable, nnx.Variable)
                and id(own := variable.get_raw_value()) in replacements
            ):
                put = partial(variable.set_raw_value, _unsafe_bypass_check=True)
                put(replacements[id(own)])
                if isinstance(variable, nnx.Param):
                    undo.callback(put, own)
        return undo.close

    def replica(self, module: Any) -> Callable[..., Any]:
        replica: Callable[..., Any] = nnx.clone(module)
        return replica


def install(session: Session) -> None:
    kind = NnxModules()

    def around(record: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if session.calls.innermost is not None:
            return record(module, *args, **kwargs)
        check_for_unseen_gradient(session)
        result = record(module, *args, **kwargs)
        place = session.calls.last_root
        weights = weights_in(kind, module, place.root, place.path)
        if buffers := [weight for weight in weights if weight.role is Role.BUFFER]:
            session.training.buffers(buffers)
        return result

    if session.options.no_dropout:
        session.patches.wrap(nnx.Dropout, "__call__", lambda _, module, inputs, **__: inputs)
        disable_attention_dropout(session, attention)
    hook_subclasses(session, kind, nnx.Module, around)


def _fields(module: Any) -> dict[str, Any]:
    fields = ((str(name), value) for name, value in vars(module).items())
    return {name: value for name, value in fields if not name.startswith("_pytree__")}


def _holds_arrays(value: object) -> bool:
    return is_a(value, nnx.Variable) or is_array(value)

"""Records every call of a flax.linen.Module."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any

from flax import linen
from flax.core import axes_scan

from tracediff.recorder import Modules, Place, Role, Session, Weight, dotted, is_a
from tracediff_jax.callbacks import callbacks_as_dead_code
from tracediff_jax.gradients import check_for_unseen_gradient
from tracediff_jax.randomness import disable_attention_dropout
from tracediff_jax.trees import arrays_in, replace_arrays

_NOT_WEIGHTS = ("cache", "intermediates", "perturbations")


class LinenModules(Modules):
    """A linen module knows its own path, and its weights are in its scope: see `_weights`."""

    immutable = True

    def is_module(self, value: object) -> bool:
        return is_a(value, linen.Module)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return ()

    def weights(self, module: Any) -> Iterable[tuple[str, Any, Role]]:
        return ()

    def attributes(self, module: Any) -> Mapping[str, Any]:
        return {name: value for name, value in vars(module).items() if name != "name"}

    def assign(self, module: Any, replacements: Mapping[int, Any]) -> Callable[[], object]:
        # The scope is made anew for each `apply`, so there is nothing to put back.
        held = module.scope._variables
        module.scope._variables = replace_arrays(dict(held), replacements)
        return lambda: None

    def replica(self, module: Any) -> Callable[..., Any]:
        unbound, variables = module.unbind()
        return lambda *args, **kwargs: unbound.apply(variables, *args, **kwargs, mutable=True)[0]


def install(session: Session) -> None:
    kind, calls = LinenModules(), session.calls
    initialising: list[Any] = []

    def intercept(forward: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        is_dropout = isinstance(context.module, linen.Dropout) and context.method_name == "__call__"
        if session.options.no_dropout and is_dropout:
            forward = _identity
        return session.guard.call(partial(run, context), forward, *args, **kwargs)

    def run(context: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module, caller = context.module, calls.innermost
        if module.scope is not None and module.is_initializing():
            return initialise(module, forward, args, kwargs)
        if context.method_name != "__call__" or not session.is_open:
            return forward(*args, **kwargs)
        if caller is None:
            return run_root(module, forward, args, kwargs)
        if not kind.is_module(caller) or module.scope is None:
            return calls.run(kind, module, forward, args, kwargs)
        # A lifted transformation calls the module a second time, as super().__call__ does.
        if _is_lifted(context.orig_method.func) or _path(module) == _path(caller):
            return forward(*args, **kwargs)
        place = Place(calls.last_root.root, _path(module), ())
        return calls.run(kind, module, forward, args, kwargs, place)

    def initialise(module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_outermost = not initialising
        initialising.append(module)
        try:
            with session.ignoring_logs() if is_outermost else nullcontext():
                return forward(*args, **kwargs)
        finally:
            initialising.pop()

    def run_root(module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        check_for_unseen_gradient(session)
        model = module
        while kind.is_module(model.parent):
            model = model.parent
        name = type(model).__name__
        root = calls.models.label_by_shapes(name, _weights(model, name))
        place = Place(root, _path(module), _weights(model, root))
        result = calls.run(kind, module, forward, args, kwargs, place)
        if buffers := [weight for weight in _weights(model, root) if weight.role is Role.BUFFER]:
            session.training.buffers(buffers)
        return result

    if session.options.no_dropout:
        disable_attention_dropout(session, linen.attention)
    _let_scan_find_its_constants(session)
    interception = linen.intercept_methods(intercept)
    interception.__enter__()
    session.patches.on_undo(lambda: interception.__exit__(None, None, None))


def _let_scan_find_its_constants(session: Session) -> None:
    """It refuses a body whose inputs outlive dead-code elimination, as a callback makes them."""
    real = axes_scan.pe

    def dce_jaxpr(*args: Any, **kwargs: Any) -> Any:
        with callbacks_as_dead_code():
            return real.dce_jaxpr(*args, **kwargs)

    own = ModuleType(real.__name__)  # For scan alone: the compiler must keep the callbacks.
    vars(own).update(vars(real), dce_jaxpr=dce_jaxpr)
    session.patches.set(axes_scan, "pe", own)


def _path(module: Any) -> str:
    return "" if module.scope is None else dotted(*module.path)


def _weights(model: Any, root: str) -> list[Weight]:
    collections = {} if model.scope is None else model.variables
    return [
        Weight(root, dotted(_path(model), leaf.slot), leaf.value, _role(collection))
        for collection, tree in collections.items()
        if collection not in _NOT_WEIGHTS
        for leaf in arrays_in(tree)
    ]


def _role(collection: str) -> Role:
    return Role.PARAMETER if collection == "params" else Role.BUFFER


def _is_lifted(method: Any) -> bool:
    return bool(getattr(method, "__globals__", {}).get("__name__") == "flax.linen.transforms")


def _identity(inputs: Any, *_: Any, **__: Any) -> Any:
    return inputs

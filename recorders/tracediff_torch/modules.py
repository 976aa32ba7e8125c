"""Records every call of a torch.nn.Module.

`Module.__call__` itself is replaced, because torch's global hooks cannot see keyword arguments
before the call has had the chance to change them.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame

from tracediff.recorder import Modules, Role, Session, frames, is_a
from tracediff_torch.compiled import CompiledEvents
from tracediff_torch.events import list_call
from tracediff_torch.operations import FUSED_UNLESS_WATCHED, OperationWatcher
from tracediff_torch.precision import Products, autocast_devices
from tracediff_torch.quantized import input_format, packed_weights
from tracediff_torch.stand_ins import notice_offloaded, original_of
from tracediff_torch.tensors import overwrite

_WRAPPERS = nn.parallel.DistributedDataParallel | nn.DataParallel


class TorchModules(Modules):
    def __init__(self, products: Products) -> None:
        self._products = products
        self.earlier_values: dict[int, Any] = {}
        """By id, what buffers held when the compiled call that is being recorded began."""

    def is_module(self, value: object) -> bool:
        return is_a(value, nn.Module)

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        # named_children() would drop the second name of a module that is used twice.
        inside = module._modules.items()
        return [(name, self.unwrapped(child)) for name, child in inside if child is not None]

    def weights(self, module: Any) -> Iterable[tuple[str, Any, Role]]:
        notice_offloaded(module)
        for tensors, role in ((module._parameters, Role.PARAMETER), (module._buffers, Role.BUFFER)):
            for name, tensor in tensors.items():
                if tensor is not None and not nn.parameter.is_lazy(tensor):
                    yield name, self.earlier_values.get(id(tensor), tensor), role
        for name, tensor in packed_weights(module):
            if tensor is not None:
                yield name, tensor, Role.PARAMETER

    def attributes(self, module: Any) -> Mapping[str, Any]:
        return dict(vars(module))

    def assign(self, module: Any, replacements: Mapping[int, Any]) -> Callable[[], object]:
        # For good, and inside the same objects, since the optimizer holds those.
        overwrite([*module.parameters(), *module.buffers()], replacements)
        return lambda: None

    def full_precision(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        for device in list(autocast_devices()):
            stack.enter_context(torch.autocast(device, enabled=False))
        return stack

    def forward(self, module: Any) -> Callable[..., Any]:
        scripted = isinstance(module, torch.jit.ScriptModule)
        forward: Callable[..., Any] = (nn.Module if scripted else type(module)).forward
        return forward

    def type_name(self, module: Any) -> str:
        # fully_shard makes a subclass for each module, with a prefix to its name.
        is_sharded = type(module).__bases__[0].__name__ == "FSDPModule"
        return (type(module).__bases__[-1] if is_sharded else type(module)).__name__

    def unwrapped(self, module: Any) -> Any:
        if isinstance(module, _WRAPPERS):
            return self.unwrapped(module.module)
        inside = vars(module).get("_modules", ())  # TorchScript's is no dict.
        return self.unwrapped(inside["_orig_mod"]) if "_orig_mod" in inside else original_of(module)

    def precision(self) -> str:
        types = map(torch.get_autocast_dtype, autocast_devices())
        return str(next(types, "")).removeprefix("torch.")

    def precision_of(self, module: Any) -> str:
        return self._products.of_module(module)


def hook_modules(
    session: Session, kind: TorchModules, compiled: CompiledEvents, watcher: OperationWatcher
) -> None:
    original, calls = nn.Module.__call__, session.calls

    def record(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_traced:
            return forward(*args, **kwargs)
        if not (session.is_open or compiled.graph_events is not None):
            calls.passes_over(kind, module)
            return forward(*args, **kwargs)
        if isinstance(module, nn.DataParallel):  # Its replicas are recorded, each in its thread.
            return forward(*args, **kwargs)
        compiled.flush()
        inner = kind.unwrapped(module)
        if kind.kind_of(inner) is not kind:
            return forward(*args, **kwargs)
        if inner is calls.innermost:  # Its wrapper is being recorded in its name.
            return forward(*args, **kwargs)
        if calls.innermost is None and _is_observer(inner):
            return forward(*args, **kwargs)
        _prepare(session, inner, args, kwargs)
        if compiled.graph_events is not None:
            return list_call(compiled.graph_events, forward, inner, args, kwargs)
        if form := input_format(inner):
            forward = partial(_quantizing, session, form, forward)
        return watcher.around(
            inner, forward, lambda watched: calls.run(kind, inner, watched, args, kwargs)
        )

    @wraps(original)
    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled.trace_call(original, module, args, kwargs)
        # The compiler watches every function that starts, and must not see the recorder's own.
        compiler = set_eval_frame(None)
        is_unkept = is_graph = False
        with session.guard:
            # What compiled code still holds may end the brief call.
            is_unkept = compiler is None and calls.is_in_brief_call and not compiled.has_pending
            is_graph = not is_unkept and _is_compiled_graph(module)
        if is_unkept and not isinstance(module, FUSED_UNLESS_WATCHED):
            with calls.log.passed_over:
                return original(module, *args, **kwargs)
        if is_graph:
            set_eval_frame(compiler)
            return original(module, *args, **kwargs)
        forward = partial(compiled.resume, compiler, original, module)
        try:
            return session.guard.call(partial(record, module), forward, *args, **kwargs)
        finally:
            set_eval_frame(compiler)

    session.patches.set(nn.Module, "__call__", call)


def _is_observer(module: Any) -> bool:
    """Outside a model, one only measures a weight that is being quantised."""
    return type(module).__module__ == "torch.ao.quantization.observer"


def _quantizing(
    session: Session, form: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    session.calls.quantizes(*form)
    return forward(*args, **kwargs)


def _is_compiled_graph(module: Any) -> bool:
    """Some back ends run what they have compiled as a module."""
    homes = (frame.f_globals.get("__name__") for frame in frames())
    return isinstance(module, torch.fx.GraphModule) and "torch._dynamo.eval_frame" in homes


def _prepare(session: Session, module: Any, args: Any, kwargs: Any) -> None:
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and hasattr(module, "_initialize_hook"):
        # What the call would do first anyway, but now the new weights can be recorded.
        module._infer_parameters(module, args, kwargs)
    elif isinstance(module, torch.jit.ScriptModule):
        session.note("calls inside TorchScript modules were not captured")
    elif isinstance(module, nn.TransformerEncoderLayer) and not (
        module.training or module._forward_hooks
    ):
        # The layer calls none of its modules unless one of them has a hook.
        session.patches.on_undo(module.register_forward_hook(lambda *_: None).remove)
        session.note("nn.TransformerEncoderLayer ran module by module, not as one fused kernel")

"""Keeps the recording of kernels out of the compiler's way."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame

from tracediff.recorder import Launch, Session
from tracediff_torch.compiled import CompiledEvents
from tracediff_torch.events import list_launch
from tracediff_torch.tensors import has_no_values


def hook_kernels(session: Session, compiled: CompiledEvents) -> None:
    original = session.kernels.run

    def record(launch: Launch, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # A custom operator's body also runs on fake tensors, to learn its results' shapes.
        if torch.compiler.is_compiling() or any(map(has_no_values, (*args, *kwargs.values()))):
            return forward(*args, **kwargs)
        compiled.flush()
        if compiled.graph_events is not None:
            return list_launch(compiled.graph_events, forward, launch, args, kwargs)
        return original(launch, forward, args, kwargs)

    def run(
        launch: Launch, target: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled.trace_kernel(launch, target, args, kwargs)
        compiler = set_eval_frame(None)
        forward = partial(compiled.resume, compiler, target)
        try:
            return session.guard.call(partial(record, launch), forward, *args, **kwargs)
        finally:
            set_eval_frame(compiler)

    session.patches.set(session.kernels, "run", run)

"""Reports each function of torch that the program calls, as the program wrote it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from tracediff.recorder import Session, Tensors, checksum, frames

_RANDOM = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("multinomial", "bernoulli", "normal", "poisson", "gumbel_softmax", "dropout"),
    *("bernoulli_", "normal_", "uniform_", "kaiming_uniform_", "exponential_", "random_"),
    *("_standard_gamma", "_sample_dirichlet", "binomial"),
}
FUSED_UNLESS_WATCHED = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)


class OperationWatcher(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, session: Session, tensors: Tensors) -> None:
        super().__init__()
        self.is_suspended = False
        self._session, self._tensors = session, tensors
        if session.operations.are_recorded:
            _insert(self)
            session.patches.on_undo(_remove)
            session.patches.wrap(torch.utils, "swap_tensors", self._swap)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            with self._session.guard:
                if self._session.operations.are_watched:
                    self._report(func, args, kwargs or {}, result)
        return result

    def around(
        self, module: Any, forward: Callable[..., Any], record: Callable[[Callable[..., Any]], Any]
    ) -> Any:
        """`record(forward)`, with only `forward` watched: every look at a tensor would be slow."""
        # Such a module must compute what it does when nothing watches.
        is_fused = isinstance(module, FUSED_UNLESS_WATCHED) and not module.training
        place = self.step_aside()

        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal place
            if place is None or is_fused or self._session.calls.is_in_brief_call:
                return forward(*args, **kwargs)
            self.step_back(place)
            try:
                return forward(*args, **kwargs)
            finally:
                place = self.step_aside()

        try:
            result = record(watched)
        finally:
            self.step_back(place)
        if self.is_suspended:
            self._resume()
        return result

    def step_aside(self) -> int | None:
        """Stop watching. Returns its place among this thread's modes, if it had one."""
        modes = _get_current_function_mode_stack()
        if self not in modes:
            return None
        _restack([mode for mode in modes if mode is not self])
        return int(modes.index(self))

    def step_back(self, place: int | None) -> None:
        if place is not None and self._session.patches.active:
            _insert(self, place)

    def _resume(self) -> None:
        """Compiled code stops the watching, and only a model's return shows that it has ended."""
        if self._session.calls.innermost is None and not _is_inside_compiled_function():
            self.is_suspended = False
            _insert(self)

    def _report(
        self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
    ) -> None:
        name = getattr(func, "__name__", "")
        if name == "__setitem__":
            result = args[0]
        elif not isinstance(result, torch.Tensor | tuple | list) or torch.jit.is_tracing():
            return
        elif name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name in ("grad", "_base", "_grad"):
                return
        args = args[1:] if name == "copy_" else args  # What it held before is gone.
        draw = self._draw(kwargs.get("generator")) if name in _RANDOM else None
        operations = self._session.operations
        operations.add(self._tensors, name, args, kwargs, result, draw=draw)
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place and (whole := getattr(result, "_base", None)) is not None:
            operations.add(self._tensors, "__setitem__", (whole, result), {}, whole)

    def _draw(self, generator: Any) -> str:
        state = (
            self._tensors.random_state() if generator is None else generator.get_state().tolist()
        )
        return checksum(np.frombuffer(repr(state).encode(), np.uint8))

    def _swap(self, original: Callable[..., Any], *tensors: Any, **named: Any) -> Any:
        """It refuses a tensor that anything refers to, however weakly."""
        self._session.operations.forget(*tensors, *named.values())
        return original(*tensors, **named)


@contextmanager
def unwatched() -> Iterator[None]:
    modes = _get_current_function_mode_stack()
    watcher = _remove()
    try:
        yield
    finally:
        if watcher is not None:
            _insert(watcher, modes.index(watcher))


def stop_watching() -> None:
    """The compiler would trace the watcher along with the program."""
    if (watcher := _remove()) is not None:
        watcher.is_suspended = True


def _is_inside_compiled_function() -> bool:
    return any(frame.f_code.co_name == "compile_wrapper" for frame in frames())


def _insert(watcher: OperationWatcher, place: int | None = None) -> None:
    """Below the program's own modes, which each take the top one off when they end."""
    modes = _get_current_function_mode_stack()
    if place is None:  # That of `set_default_device` must be the lowest.
        place = int(getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) in modes[:1])
    _restack([*modes[:place], watcher, *modes[place:]])


def _remove() -> OperationWatcher | None:
    modes = _get_current_function_mode_stack()
    watcher = next((mode for mode in modes if isinstance(mode, OperationWatcher)), None)
    if watcher is not None:
        _restack([mode for mode in modes if mode is not watcher])
    return watcher


def _restack(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)

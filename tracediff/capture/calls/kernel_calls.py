"""Records a kernel's call as that of a module with no weights."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from tracediff.capture.calls.describe import named_arguments
from tracediff.capture.calls.following import Calls
from tracediff.capture.launch import Launch, innermost
from tracediff.capture.recorder import Modules
from tracediff.trace.model import LAUNCH, Role


class KernelCalls(Modules):
    are_kernels = True

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def run(
        self,
        launch: Launch,
        target: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """A recorder wraps this, where its framework must know that a kernel is running."""
        watched = partial(self._calls.watching_inputs, target)
        return self._calls.run(self, launch, watched, args, kwargs)

    def is_module(self, value: object) -> bool:
        return isinstance(value, Launch)

    def children(self, module: Launch) -> Iterable[tuple[str, Any]]:
        return ()

    def weights(self, module: Launch) -> Iterable[tuple[str, Any, Role]]:
        return ()

    def attributes(self, module: Launch) -> Mapping[str, Any]:
        return {LAUNCH + key: value for key, value in module.facts.items()}

    def type_name(self, module: Launch) -> str:
        return module.name

    def arguments(
        self, module: Launch, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        function = module.function
        # A partial's own signature leaves out the arguments that it has been given.
        plain = function if isinstance(function, partial) else innermost(function)
        return named_arguments(plain, args, kwargs, is_method=False)

    def contents(self, value: object) -> Mapping[str, Any]:
        return {}

    def is_loss(self, module: Launch) -> bool:
        return False

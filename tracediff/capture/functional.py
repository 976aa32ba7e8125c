"""Gradients in frameworks where a function returns them, as a tree shaped like its argument."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tracediff.capture.calls.following import Calls
from tracediff.capture.channel import Channel, Nesting
from tracediff.capture.functions.following import Functions
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.capture.training import Training
from tracediff.trace.model import Role


class FunctionalGradients:
    """Remembers which parameter each leaf of a differentiated tree is."""

    def __init__(
        self, channel: Channel, calls: Calls, functions: Functions, training: Training
    ) -> None:
        self.depth = 0
        """How many recorded differentiations the running code is inside."""
        self.pulling_back = Nesting()
        """Within `with`, the program is in a `vjp`, of which only kernels' gradients are kept."""
        self._channel, self._calls, self._training = channel, calls, training
        self._functions = functions
        self._names: dict[tuple[str, tuple[int, ...]], list[Weight]] = {}
        self._by_slot: dict[str, list[Weight]] = {}
        self._seen: dict[tuple[str, tuple[int, ...]], Weight] = {}

    @property
    def is_differentiating(self) -> bool:
        return bool(self.depth or self.pulling_back.depth)

    def vjp(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What a recorder wraps its framework's `vjp` in."""
        with self.pulling_back:
            return original(*args, **kwargs)

    def differentiate(
        self,
        function: Callable[..., Any],
        transform: Callable[[Callable[..., Any]], tuple[Any, Iterable[Leaf]]],
        variables: Callable[..., Sequence[Leaf]],
        loss_of: Callable[[Any], Any],
    ) -> Any:
        """Record one evaluation of a gradient.

        `transform` differentiates the function that it is given, and returns its own result and
        the gradients, best as a generator, which is then run under guard. `variables` picks the
        differentiated leaves from the function's arguments.
        """
        record = partial(self._differentiate, variables, loss_of)
        return self._channel.guard.call(record, transform, function)[0]

    def named(self, leaves: Iterable[Leaf]) -> list[Weight]:
        """The leaves of a tree shaped like a differentiated one, under their parameters' names."""
        return [replace(name, value=leaf.value) for leaf in leaves for name in self._lookup(leaf)]

    def _lookup(self, leaf: Leaf) -> list[Weight]:
        # The shape tells apart two models that use the same paths.
        known = self._names.get((leaf.slot, tuple(leaf.value.shape))) or self._seen_as(leaf)
        return known or self._by_slot.get(leaf.slot) or [Weight("", leaf.slot, None)]

    def _seen_as(self, leaf: Leaf) -> list[Weight]:
        keys = ((suffix, tuple(leaf.value.shape)) for suffix in _suffixes(leaf.slot))
        return [self._seen[key] for key in keys if key in self._seen][:1]

    def remember(self, weights: Iterable[Weight]) -> None:
        """Keep the names of weights, for trees that are seen while no module runs."""
        for weight in weights:
            self._seen[weight.name, tuple(weight.value.shape)] = replace(weight, value=None)

    def learn(self, leaves: Iterable[Leaf], used: Iterable[Weight]) -> list[Leaf]:
        """Name the leaves that are among the `used` weights, and return the others."""
        by_identity: dict[int, dict[tuple[str, str], Weight]] = {}
        by_name: dict[str, Weight] = {}
        for weight in used:
            name = replace(weight, value=None)
            by_identity.setdefault(id(weight.value), {})[weight.root, weight.name] = name
            by_name[weight.name] = name
        unknown = []
        for leaf in leaves:
            # A weight that was cast or stacked on its way in is another tensor with the same path.
            alike = [by_name[suffix] for suffix in _suffixes(leaf.slot) if suffix in by_name]
            names = list(by_identity.get(id(leaf.value), {}).values())
            if names := names or alike[:1] or self._seen_as(leaf):
                self._names[leaf.slot, tuple(leaf.value.shape)] = self._by_slot[leaf.slot] = names
            else:
                unknown.append(leaf)
        return unknown

    def _differentiate(
        self,
        variables: Callable[..., Sequence[Leaf]],
        loss_of: Callable[[Any], Any],
        transform: Callable[[Callable[..., Any]], tuple[Any, Iterable[Leaf]]],
        function: Callable[..., Any],
    ) -> tuple[Any, Iterable[Leaf]]:
        channel, training = self._channel, self._training
        frozen: list[Weight] | None = None

        def observe(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal frozen
            leaves = variables(*args, **kwargs)
            used: list[Weight] = []
            self._calls.weight_listeners.append(used.extend)
            try:
                result = function(*args, **kwargs)
                self._functions.settle()
            finally:
                self._calls.weight_listeners.remove(used.extend)
            loss = loss_of(result)
            if channel.is_tensor(loss):
                frozen = self._learn_names(leaves, used)
                training.begin_backward(loss)
            return result

        def observed(*args: Any, **kwargs: Any) -> Any:
            return channel.guard.call(observe, function, *args, **kwargs)

        gradients: list[Weight] = []
        channel.deliver(channel.steps.begin_step_if_updated)
        self.depth += 1
        try:
            result, leaves = transform(observed)
            gradients = self.named(leaves) + (frozen or [])
        finally:
            self.depth -= 1
            fed = {} if frozen is None else training.end_backward(gradients)
        return channel.replaced(result, fed), ()

    def _learn_names(self, leaves: Sequence[Leaf], used: Sequence[Weight]) -> list[Weight]:
        """Returns the parameters that were used but not differentiated, with no value."""
        loose = self.learn(leaves, used)
        # With modules about, a tree in which none of them appears is an input, not parameters.
        if len(loose) < len(leaves) or not used:
            self._training.parameters([Weight("", x.slot, x.value) for x in loose])
        differentiated = {(weight.root, weight.name) for weight in self.named(leaves)}
        parameters = dict.fromkeys((w.root, w.name) for w in used if w.role is Role.PARAMETER)
        return [Weight(*key, None) for key in parameters if key not in differentiated]


def _suffixes(slot: str) -> list[str]:
    """The ends of a dotted path, longest first."""
    parts = slot.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]

"""Changes the precision of a program's operations, for an experiment.

An upcast keeps the program from narrowing a value to half precision. A perturbed run rounds each
value that descends from a weight or an input, to show how far rounding moves all the later ones.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

from tracediff.capture.channel import Channel
from tracediff.capture.operations.following import Operations
from tracediff.capture.operations.node import ByIdentity
from tracediff.capture.recorder import Tensors
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role

_FULL, _DOUBLE = "float32", "float64"
_HALF = ("bfloat16", "float16")


class _Origin(Enum):
    GIVEN = auto()
    """A weight or an input. It is rounded where it is read, since the program holds it."""
    COMPUTED = auto()
    """It descends from one, and was rounded when it was made."""


class Arithmetic:
    """A recorder passes each operation through `run`, if `is_changed`.

    What is computed from integers and buffers alone stays exact, as it does in a careful port.
    Rounding a table of positions would give noise that hides any fault.
    """

    def __init__(self, channel: Channel, operations: Operations) -> None:
        self._channel, self._operations = channel, operations
        options = channel.options
        self._upcasts, self._rounding = options.upcast and options.upcasts_setup, options.rounding
        self._origins = ByIdentity[_Origin]()
        self.is_changed = options.upcast or self._rounding is not None

    def given(self, weights: Sequence[Weight], inputs: Sequence[Leaf]) -> None:
        """Report what a call is given. An input with one axis, such as a timestep, stays exact."""
        self._upcasts = self._channel.options.upcast
        if self._rounding is None:
            return
        parameters = (weight.value for weight in weights if weight.role is Role.PARAMETER)
        data = (leaf.value for leaf in inputs if len(getattr(leaf.value, "shape", ())) > 1)
        for value in (*parameters, *data):
            if (tensors := self._channel.framework_of(value)) and _is_wide(tensors, value):
                memory = tensors.memory_of(value)
                self._origins.set(memory, self._origins.get(memory) or _Origin.GIVEN)

    def run(
        self,
        tensors: Tensors,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        written: Sequence[Any] = (),
        keeps_type: bool = False,
        has_half_kernel: bool = False,
    ) -> Any:
        """`function(*args, **kwargs)` at the experiment's precision.

        `written` are the tensors that it changes in place. If it `keeps_type`, no upcast applies.
        If it `has_half_kernel`, it may be tried on operands in half precision.
        """
        channel = self._channel
        if not self.is_changed or channel.unobserved.depth or not channel.is_open:
            return function(*args, **kwargs)
        with channel.unobserved:
            operands = list(filter(tensors.is_tensor, _items([*args, *kwargs.values()])))
            is_rounded = self._rounding is not None and self._is_noisy(tensors, operands)
            changes = {}
            if self._upcasts and not keeps_type:
                changes = _widened(tensors, operands, [*args, *kwargs.values()])
            if is_rounded:
                given = (x for x in operands if self._origin(tensors, x) is _Origin.GIVEN)
                changes |= {id(x): self._rounded(tensors, x) for x in given}
            for tensor in written:
                changes.pop(id(tensor), None)
            if is_rounded and has_half_kernel and not written:
                function = self._with_half_kernel(tensors, function, operands)
        changed = partial(_map, lambda value: changes.get(id(value), value))
        result = function(*changed(args), **{key: changed(x) for key, x in kwargs.items()})
        if not is_rounded:
            return result
        with channel.unobserved:
            for tensor in written:
                self._round_in_place(tensors, tensor)
            return result if written else _map(partial(self._computed, tensors), result)

    def _with_half_kernel(
        self, tensors: Tensors, function: Callable[..., Any], operands: Sequence[Any]
    ) -> Callable[..., Any]:
        """The function as a half-precision program runs it, unless an operand must stay exact."""
        half = self._rounding and self._rounding.kernel_type
        floats = [operand for operand in operands if dtype_named(tensors.dtype(operand)).eps]
        if not (half and all(self._origin(tensors, operand) for operand in floats)):
            return function

        def cast(source: str, target: str, value: Any) -> Any:
            is_cast = tensors.is_tensor(value) and tensors.dtype(value) == source
            return tensors.convert(value, target) if is_cast else value

        def in_half(*args: Any, **kwargs: Any) -> Any:
            narrowed = partial(_map, partial(cast, _FULL, half))
            try:
                result = function(*narrowed(args), **{k: narrowed(x) for k, x in kwargs.items()})
            except RuntimeError:  # It has no such kernel.
                return function(*args, **kwargs)
            return _map(partial(cast, half, _FULL), result)

        return in_half

    def _is_noisy(self, tensors: Tensors, operands: Sequence[Any]) -> bool:
        """Outside a model, a weight alone makes nothing noisy, as when it is saved or updated."""
        origins = {self._origin(tensors, operand) for operand in operands}
        is_in_model = self._operations.is_inside or self._operations.are_in_function
        return _Origin.COMPUTED in origins or (_Origin.GIVEN in origins and is_in_model)

    def _origin(self, tensors: Tensors, tensor: Any) -> _Origin | None:
        if not _is_wide(tensors, tensor):
            return None
        origin = self._origins.get(tensors.memory_of(tensor))
        # Of a plain function that is a model, the weights are known only once it has returned.
        may_be_weight = self._operations.are_in_function and len(tensor.shape) > 1
        return origin or (_Origin.GIVEN if may_be_weight else None)

    def _computed(self, tensors: Tensors, value: Any) -> Any:
        if not (tensors.is_tensor(value) and _is_wide(tensors, value)):
            return value
        rounded = self._rounded(tensors, value)
        self._origins.set(tensors.memory_of(rounded), _Origin.COMPUTED)
        return rounded

    def _round_in_place(self, tensors: Tensors, tensor: Any) -> None:
        if _is_wide(tensors, tensor) and self._origin(tensors, tensor) is not _Origin.GIVEN:
            self._origins.set(tensors.memory_of(tensor), _Origin.COMPUTED)
            tensors.write_into(tensor, self._rounded(tensors, tensor))

    def _rounded(self, tensors: Tensors, tensor: Any) -> Any:
        assert self._rounding is not None
        if tensors.dtype(tensor) == _FULL:
            return tensors.with_bits(tensor, self._rounding.of_bits)
        return tensors.convert(self._rounded(tensors, tensors.convert(tensor, _FULL)), _DOUBLE)


def _is_wide(tensors: Tensors, tensor: Any) -> bool:
    return tensors.dtype(tensor) in (_FULL, _DOUBLE) and tensors.can_sample(tensor)


def _widened(tensors: Tensors, operands: Sequence[Any], arguments: Sequence[Any]) -> dict[int, Any]:
    """By id: float32 for each half type that is asked for, and for a half operand in a mix."""
    types = ((value, tensors.wider_type(value)) for value in arguments)
    changes = {id(value): wider for value, wider in types if wider is not None}
    if any(tensors.dtype(operand) == _FULL for operand in operands):
        half = (x for x in operands if tensors.dtype(x) in _HALF and tensors.can_sample(x))
        changes |= {id(operand): tensors.convert(operand, _FULL) for operand in half}
    return changes


def _items(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        yield from value if type(value) in (tuple, list) else [value]


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_map(function, item) for item in value)
    return function(value)

"""Runs a kernel on a case's inputs, and reads what it returns, writes and differentiates."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from numbers import Number
from typing import Any

import numpy as np

from tracediff.capture.arrays import Arrays, Weighted
from tracediff.capture.kernel import unlaunched
from tracediff.capture.tensors.leaves import Leaf, find_leaves
from tracediff.capture.tensors.quantized import Quantized
from tracediff.errors import TracediffError
from tracediff.kernels.cases import EXAMPLE, GRADIENT, REPEATED, Case, Cases
from tracediff.kernels.example import Kind
from tracediff.kernels.frameworks import NUMPY, framework_of, frameworks, values_of
from tracediff.kernels.values import broadcast, laid_out
from tracediff.text import dotted
from tracediff.trace.dtypes import Array, dtype_named

OUTPUT, GRADIENT_OF = "output", "the gradient of "
_ENTERING = 1 << 16
"""Sets the seeds of the entering gradients apart from those of the inputs."""


@dataclass
class CallValues:
    """All that one call gave, by name."""

    results: dict[str, Array] = field(default_factory=dict)
    """What it returned, and then the arguments that it is known to write into."""
    gradients: dict[str, Array] = field(default_factory=dict)
    """By the name of the argument."""
    entering: dict[str, Array] = field(default_factory=dict)
    """The gradient that was given to each result."""
    changed: list[str] = field(default_factory=list)
    """The arguments that it left with other bits."""
    returned: list[Leaf] = field(default_factory=list)

    @property
    def values(self) -> dict[str, Array]:
        return self.results | {GRADIENT_OF + k: v for k, v in self.gradients.items()}


@dataclass(frozen=True, eq=False)
class BoundKernel:
    """A kernel, with the framework whose tensors it takes."""

    function: Any
    cases: Cases
    framework: Arrays
    writes: Sequence[str] = ()
    """The arguments that are results of it."""
    grid: Any = None
    """If it is launched as `function[grid](...)`."""

    @classmethod
    def for_example(cls, function: Callable[..., Any], cases: Cases) -> "BoundKernel":
        """The example's framework, unless the kernel only takes another, or answers in another.

        Raises what the kernel raises for the example.
        """
        (function, grid), own, errors = unlaunched(function), cases.example.framework, []
        for framework in dict.fromkeys([own, *frameworks()]):
            try:
                found = cls(function, cases, framework, (), grid).forward(EXAMPLE)
            except Exception as error:
                errors.append(error)
                continue
            used = {framework_of(leaf.value) for leaf in found.returned} - {None, NUMPY}
            runner = cls(function, cases, framework, found.changed, grid)
            if used and framework not in used:
                return runner._in(used.pop() or framework)
            return runner
        raise errors[0]

    def _in(self, framework: Arrays) -> "BoundKernel":
        """A function of JAX's takes NumPy's arrays too, but only its own show a gradient."""
        other = replace(self, framework=framework)
        try:
            other.forward(EXAMPLE)
        except Exception:
            return self
        return other

    def forward(self, case: Case, inputs: Sequence[Array] | None = None) -> CallValues:
        return self.run(case, inputs or self.cases.inputs_of(case), differentiates=False)

    def launch(self, case: Case, inputs: Sequence[Array]) -> None:
        """Calls it and reads nothing, so that a recording sees only the kernel's own work."""
        with _quietly():
            self.call(case, self.tensors(case, self._held(inputs)))

    def run(
        self,
        case: Case,
        inputs: Sequence[Array],
        *,
        differentiates: bool = True,
        entering: Mapping[str, Array] | None = None,
        room: Sequence[Array] = (),
    ) -> CallValues:
        """`entering` are gradients to give again. `room` is like what the kernel will allocate."""
        is_wide = not self.framework.has_float64 and any(x.dtype == np.float64 for x in inputs)
        with (
            _quietly(),
            self.framework.wide() if is_wide and entering is not None else nullcontext(),
        ):
            tensors = self.tensors(case, inputs if entering is not None else self._held(inputs))
            if case.variation == REPEATED and entering is None:
                tensors, earlier = self._after_other_calls(case, tensors)
            else:
                earlier = []
            before = [(values_of(x.value), x) for x in earlier]
            given = list(map(values_of, tensors))
            self._poison(room)
            found = self._differentiated(case, tensors, entering or {}, differentiates)
            for argument, tensor, old in zip(self._arguments, tensors, given, strict=True):
                now = values_of(tensor)
                found.changed += [argument.name] * (now.tobytes() != old.tobytes())
                if argument.name in self.writes and all(
                    x.value is not tensor for x in found.returned
                ):
                    found.results[argument.name] = now
            if any(old.tobytes() != values_of(x.value).tobytes() for old, x in before):
                found.changed.append("the result of an earlier call")
        return found

    @property
    def _arguments(self) -> Sequence[Any]:
        return self.cases.example.arguments

    def _held(self, inputs: Sequence[Array]) -> list[Array]:
        is_narrow = not self.framework.has_float64
        return [x.astype(np.float32) if is_narrow and x.dtype == np.float64 else x for x in inputs]

    def tensors(self, case: Case, inputs: Sequence[Array]) -> list[Any]:
        made = []
        for argument, values in zip(self._arguments, inputs, strict=True):
            layout = case.layout_of(self.cases.target_of(argument))
            is_dense = self.takes_pointers or (
                layout == "broadcast" and argument.name in self.writes
            )
            made.append(
                laid_out(values, "" if is_dense else layout, self.framework, argument.given)
            )
        return made

    def arguments(self, case: Case, tensors: Sequence[Any]) -> list[Any]:
        return self.cases.example.filled(tensors, dict(case.sizes), self.cases.fixed)

    def call(self, case: Case, tensors: Sequence[Any]) -> list[Leaf]:
        function = self.function if self.grid is None else self.function[self._grid_for(case)]
        result = function(*self.arguments(case, tensors))
        found = find_leaves(result, _is_result)
        return [replace(leaf, slot=dotted(OUTPUT, leaf.slot)) for leaf in found]

    @property
    def takes_pointers(self) -> bool:
        """Whether it is launched as Triton's are, and so is told of strides by its caller alone."""
        return isinstance(self.grid, tuple | list) or callable(self.grid)

    def _grid_for(self, case: Case) -> Any:
        """A count of tiles cannot be told from the example, and a wrong one would be unsafe."""
        example, sizes = self.cases.example, dict(case.sizes)
        if self.takes_pointers and any(old != new for old, new in case.sizes):
            counts = self.grid if isinstance(self.grid, tuple | list) else ()
            written = (size for x in example.arguments for size in x.values.shape)
            if not {*counts, *written} <= {1, *example.axes}:
                raise TracediffError("its grid or a buffer does not follow the inputs' sizes")
            return tuple(count if count == 1 else sizes[count] for count in counts) or self.grid
        return self.grid

    def _after_other_calls(
        self, case: Case, tensors: Sequence[Any]
    ) -> tuple[list[Any], list[Leaf]]:
        """Calls it on other values in the same memory. Returns the tensors, and what it gave."""
        used = self.tensors(case, self._held(self.cases.inputs_of(case, draw=1)))
        earlier = self.call(case, used)
        for leaf in earlier:
            values_of(leaf.value)  # A lazy framework must have read the old values.
        refilled = list(map(self.framework.write_into, used, tensors))
        return refilled, [] if self.writes else earlier

    def _poison(self, room: Sequence[Array]) -> None:
        """Frees memory that is full of NaN, which the kernel's next `empty` is likely to get."""
        floats = (x for x in room if dtype_named(x.dtype.name).kind == "float" and x.ndim)
        like = self._arguments[0].given
        _ = [self.framework.made(np.full_like(x, np.nan), like) for x in self._held([*floats])]

    def _differentiated(
        self, case: Case, tensors: Sequence[Any], given: Mapping[str, Array], differentiates: bool
    ) -> CallValues:
        found = CallValues()
        wanted = (
            self.cases.differentiated if differentiates and self.framework.differentiates else []
        )
        places = [self._arguments.index(argument) for argument in wanted]

        def forward(primals: Sequence[Any]) -> Weighted:
            swapped = dict(enumerate(tensors)) | dict(zip(places, primals, strict=True))
            found.returned = self.call(case, list(swapped.values()))
            found.results = {leaf.slot: values_of(leaf.value) for leaf in found.returned}
            floats = [x for x in found.returned if places and self._has_gradient(x, found)]
            for number, leaf in enumerate(floats):
                result = found.results[leaf.slot]
                own = given.get(leaf.slot, self._entering(case, number, result.shape))
                found.entering[leaf.slot] = own.astype(result.dtype)
            layout = case.layout_of(GRADIENT)
            return [
                (x.value, laid_out(found.entering[x.slot], layout, self.framework, x.value))
                for x in floats
            ]

        if not places:
            forward([])
            return found
        gradients = self.framework.differentiate(forward, [tensors[place] for place in places])
        for argument, place, gradient in zip(wanted, places, gradients, strict=True):
            is_absent = gradient is None
            values = np.zeros_like(values_of(tensors[place])) if is_absent else values_of(gradient)
            found.gradients[argument.name] = values
        return found

    def _has_gradient(self, result: Leaf, found: CallValues) -> bool:
        is_float = dtype_named(found.results[result.slot].dtype.name).kind == "float"
        return is_float and self.framework.owns(result.value)

    def _entering(self, case: Case, number: int, shape: tuple[int, ...]) -> Array:
        """Every float type holds its values exactly, so both sides get the same."""
        random = np.random.default_rng([self.cases.seed, _ENTERING + number])
        values = np.asarray(np.round(random.standard_normal(shape) * 32) / 32)
        values = np.where(values == 0, 1.0, values)
        return broadcast(values) if shape and case.layout_of(GRADIENT) == "broadcast" else values


def with_buffers(runner: BoundKernel) -> BoundKernel:
    """With a written argument marked as a buffer, if it is constant or its values do not matter."""
    cases, changes = runner.cases, {}
    inputs, usual = cases.inputs_of(EXAMPLE), runner.forward(EXAMPLE).results
    for place, argument in enumerate(cases.example.arguments):
        if argument.name in runner.writes:
            other = [np.ones_like(x) if n == place else x for n, x in enumerate(inputs)]
            again = runner.forward(EXAMPLE, other).results
            is_unread = all(x.tobytes() == again[name].tobytes() for name, x in usual.items())
            if is_unread or (argument.is_constant and len(inputs) > len(runner.writes)):
                changes[argument] = {"kind": Kind.BUFFER}
    if len(changes) == len(inputs):
        return runner
    return replace(runner, cases=replace(cases, example=cases.example.changed(changes)))


def _is_result(value: object) -> bool:
    return isinstance(value, Quantized | Number) or framework_of(value) is not None


@contextmanager
def _quietly() -> Iterator[None]:
    """The odd values that a case gives are no cause for warnings, which pytest may make errors."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield

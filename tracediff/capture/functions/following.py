"""Follows the functions that are handed weights, until the program shows that it has modules.

Only its return shows that a function is the model: it has then used all the weights that its
callers hold. So its run is kept aside, and recorded afterwards.
"""

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

from tracediff.capture.calls.describe import is_of_program, last_line, program_frames
from tracediff.capture.calls.following import Calls
from tracediff.capture.calls.place import Origin
from tracediff.capture.channel import Channel
from tracediff.capture.functions import variables
from tracediff.capture.functions.runs import FunctionCalls, Run
from tracediff.capture.operations.following import Operations
from tracediff.capture.tensors.leaves import Weight, find_leaves, replace_leaves
from tracediff.trace.operation_names import MOVES, is_product

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MOST_PARTS = 1024


class Functions:
    def __init__(self, channel: Channel, calls: Calls, operations: Operations) -> None:
        self._channel, self._calls, self._operations = channel, calls, operations
        self._kind = FunctionCalls(calls)
        self._thread = threading.get_ident()
        self._running: dict[FrameType, Run] = {}
        """Outermost first."""
        self._finished: Run | None = None
        """It has used every weight, but its caller may go on to use a tied one again."""
        self._weightless: set[CodeType] = set()
        self._drew = self._is_recording = self._has_recorded = False
        operations.listener = None if channel.is_replay else self._on_operation
        calls.weight_listeners.append(self._on_weights)
        calls.before_joining = self._let_go
        channel.patches.on_undo(self._let_go)

    def settle(self) -> None:
        """Record the models that have returned. What is still running only drives them."""
        self._finished = None
        for run in self._running.values() if threading.get_ident() == self._thread else ():
            if any(part.multiplies for part in run.parts):
                parts, run.parts, run.used, run.multiplies = run.parts, [], {}, False
                run.ran = [*run.ran, *self._record(parts)][:2]

    def _on_weights(self, weights: Sequence[Weight]) -> None:
        if weights and not self._is_recording and self._operations.listener:
            self._operations.listener = None
            self._let_go()
            if self._has_recorded:  # That was no model, so what it made is this one's input.
                self._channel.steps.step.producers.clear()
        elif self._finished and not self._is_recording:
            self.settle()

    def _on_operation(self, name: str, arguments: Sequence[Any], draw: str | None) -> None:
        if threading.get_ident() != self._thread or not (self._running or self._begin()):
            return
        run = next(reversed(self._running.values()))
        given = set(map(id, arguments))
        reach = (leaf.value for outer in self._running.values() for leaf in outer.weights)
        used = {id(weight): tuple(weight.shape) for weight in reach if id(weight) in given}
        if self._finished and self._finished.used.keys().isdisjoint(used):
            self.settle()
        self._finished = None
        run.used |= used
        run.uses_weights_itself |= bool(used)
        run.computes |= name not in MOVES
        run.multiplies |= is_product(name)
        self._drew |= draw == "" or (draw is not None and self._calls.drew())

    def _begin(self) -> bool:
        """The outermost function that has weights is joined at its first operation."""
        if sys.getprofile() is not None:  # A profiler holds the only slot.
            return False
        for frame in reversed([frame for frame in program_frames() if _is_function(frame)]):
            if self._running or frame.f_code not in self._weightless:
                run = self._run_of(frame)
                if self._running or any(len(leaf.value.shape) > 1 for leaf in run.weights):
                    self._running[frame] = run
                else:
                    self._weightless.add(frame.f_code)
        if self._running:
            self._calls.drew()
            self._operations.are_in_function = True
            sys.setprofile(self._on_event)
        return bool(self._running)

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call" and is_of_program(frame) and self._is_part(frame):
            if self._calls.innermost is None and self._operations.are_watched:
                with self._channel.guard, self._channel.unobserved:
                    self._on_call(frame)
        elif event == "return" and frame in self._running:
            with self._channel.guard, self._channel.unobserved:
                self._on_return(frame, result)

    def _is_part(self, frame: FrameType) -> bool:
        """A compiler runs much code of other libraries, and of the model's only its own files."""
        files = (outer.f_code.co_filename for outer in self._running)
        is_near = frame.f_back in self._running or frame.f_code.co_filename in files
        return is_near and _is_function(frame) and frame.f_code.co_name != "__init__"

    def _on_call(self, frame: FrameType) -> None:
        if self._finished and self._finished.code is frame.f_code:
            self.settle()
        self._running[frame] = self._run_of(frame)

    def _on_return(self, frame: FrameType, result: Any) -> None:
        if self._finished in self._running[frame].parts:
            self.settle()
        run = self._running.pop(frame)
        run.result, run.drew_last, self._drew = self._kept(result), self._drew, False
        is_wrapper = len(run.ran) == 1 and run.weights and not run.multiplies
        if is_wrapper and self._can_read(run.ran[0]):
            self._record_wrapper(run, run.ran[0])
        if not (self._running and self._channel.is_open):
            self._record([run])
            self._let_go()
            return
        caller = next(reversed(self._running.values()))
        # Through jit or scan a function gets placeholders, whose use its callers cannot see.
        is_direct = frame.f_back is not None and is_of_program(frame.f_back)
        if run.used and not is_direct:
            run.used = {id(leaf.value): tuple(leaf.value.shape) for leaf in run.weights}
        caller.add(run)
        if run.multiplies and self._has_used_all(run):
            self._finished = run
        if (self._finished is run and not is_direct) or len(caller.parts) > _MOST_PARTS:
            self.settle()
            del caller.parts[:]

    def _has_used_all(self, run: Run) -> bool:
        used = Counter(run.used.values())
        held = ({id(x.value): x.value for x in r.weights} for r in (run, *self._running.values()))
        return all(Counter(tuple(x.shape) for x in own.values()) <= used for own in held)

    def _run_of(self, frame: FrameType) -> Run:
        arguments = variables.arguments_of(frame)
        weights = variables.weights_among(arguments, self._channel)
        if len(weights) == len(arguments) > 1:  # One of them must be data.
            del weights[min(reversed(weights), key=lambda name: len(weights[name]))]
        data = {name: value for name, value in arguments.items() if name not in weights}
        weights = weights or variables.weights_among(
            variables.surroundings_of(frame), self._channel
        )
        drew, self._drew = self._drew, False
        code, data = frame.f_code, self._kept(data) if weights or self._running else {}
        return Run(code, _origin(frame), data, variables.named(weights), drew_before=drew)

    def _kept(self, value: Any) -> Any:
        """With copies of its tensors, which the program may go on to change in place."""
        copies = {}
        for leaf in self._operations.traced(find_leaves(value, self._channel.is_tensor)):
            if (tensors := self._channel.framework_of(leaf.value)) and leaf.node:
                copies[id(leaf.value)] = copy = tensors.copy(leaf.value)
                self._operations.stand_in(copy, leaf.value)
        return replace_leaves(value, copies)

    def _record_wrapper(self, wrapper: Run, model: Run) -> None:
        """Only one that keeps the shape of the model's output can be more of that model."""
        is_tensor = self._channel.is_tensor
        given, made, inner_given, inner_made = (
            self._operations.traced(find_leaves(value, is_tensor)[:1])
            for value in (wrapper.data, wrapper.result, model.data, model.result)
        )
        if made and inner_made and made[0].value.shape == inner_made[0].value.shape:
            given, made = (
                own if own and inner and own[0].node is not inner[0].node else []
                for own, inner in ((given, inner_given), (made, inner_made))
            )
            behind = self._operations.behind([*given, *made])
            self._channel.deliver(self._calls.log.add_wrapper, behind, given, made)

    def _record(self, runs: Iterable[Run]) -> list[Run]:
        models = [model for run in runs for model in run.models()]
        self._is_recording = True
        try:
            for model in models:
                self._drop_stale(model)
                if model.result is not None:
                    self._calls.models.add_loose(self._in_place(self._kind.record(model)))
                    self._has_recorded = True
        finally:
            self._is_recording = False
        return models

    def _drop_stale(self, run: Run) -> None:
        run.result = run.result if self._can_read(run) else None
        for part in run.parts:
            self._drop_stale(part)

    def _can_read(self, run: Run) -> bool:
        """Not what ran under a transformation that has ended."""
        leaves = find_leaves([run.data, run.result], self._channel.is_tensor)
        return not any(t.is_stale(leaf.value) for leaf in leaves for t in self._channel.frameworks)

    def _in_place(self, weights: Sequence[Weight]) -> list[Weight]:
        owners = ((weight, self._channel.framework_of(weight.value)) for weight in weights)
        return [w for w, tensors in owners if tensors and tensors.is_trained_in_place(w.value)]

    def _let_go(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        self._running, self._finished = {}, None
        self._operations.are_in_function = False


def _is_function(frame: FrameType) -> bool:
    code = frame.f_code
    is_named = code.co_name.isidentifier() or code.co_name == "<lambda>"
    return (
        is_named and bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_flags & _RESUMABLE
    )


def _origin(frame: FrameType) -> Origin:
    caller = frame.f_back
    while caller and not is_of_program(caller):
        caller = caller.f_back
    return caller and (caller.f_code.co_filename, caller.f_lineno), last_line(frame.f_code)

"""Follows a framework's operations, as its recorder reports them."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, TypeVar

from tracediff.capture.calls.describe import program_positions, simple_settings
from tracediff.capture.calls.scopes import Scopes
from tracediff.capture.channel import Channel
from tracediff.capture.objects import is_a
from tracediff.capture.operations.last_values import LastValues
from tracediff.capture.operations.node import Makers, Node, Position
from tracediff.capture.operations.operation_log import Sent, sent
from tracediff.capture.recorder import Tensors, UnreadableError
from tracediff.capture.step_writer import Snapshot
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.trace.dtypes import HostTensor, dtype_named
from tracediff.trace.model import Settings
from tracediff.trace.operation_names import CALL, GIVEN, MOVES, shared_name
from tracediff.trace.operations import DRAW, sample_index
from tracediff.trace.stages import Stage

_Item = TypeVar("_Item", Leaf, Weight)

_LONGEST_CHAIN, _LONGEST_IN_FUNCTION = 512, 16384
_MOST_BEHIND, _MOST_BEHIND_BRIEFLY = 4096, 16
_MOST_TENSORS = 200_000
_SAMPLES_BETWEEN_RUNS = 4096
_LARGEST_BETWEEN_RUNS = 1 << 22
"""The sample of a lazy tensor holds all of it, as when a model's weights are converted."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[bool] = []
        """For each running call, whether its own operations are recorded."""
        self.latest: Node | None = None
        self.placeholders: list[Node] = []
        """Nodes whose sample is the very tracer that they stand for."""


class Operations:
    def __init__(self, channel: Channel) -> None:
        options = channel.options
        is_wanted = options.lines and options.stages & {Stage.ACTIVATIONS, Stage.RESULTS}
        self.are_recorded = bool(is_wanted) and channel.ranks == 1
        self.listener: Callable[[str, Sequence[Any], str | None], None] | None = None
        """It is given the name, arguments and draw of each operation outside a call."""
        self.are_in_function = False
        """Whether a function is running that may turn out to be a model."""
        self._channel, self._steps = channel, channel.steps
        self.run_listeners: list[Callable[[Sequence[Node]], None]] = []
        """Each is given the outputs of each run of a model."""
        self.draw_listeners: list[Callable[[str], None]] = []
        """Each is told which numbers were drawn outside a call, or else by which function."""
        self.last_values = LastValues()
        self._makers, self._thread, self._has_run = Makers(), _Thread(), False
        self._spare_samples = _SAMPLES_BETWEEN_RUNS
        self.scopes = Scopes()
        channel.patches.on_undo(self.scopes.clear)
        channel.patches.on_undo(self._makers.clear)

    @property
    def are_watched(self) -> bool:
        """Whether an operation that ran now would be recorded."""
        calls = self._thread.calls
        return not self._channel.unobserved.depth and (not calls or calls[-1])

    def add(
        self,
        tensors: Tensors,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
        *,
        draw: str | None = None,
    ) -> None:
        """Report that a function has run. If it works in place, `result` is what it changed.

        For a random one, `draw` tells which numbers it drew, or is empty if that is not known.
        """
        made = result if isinstance(result, tuple | list) else [result]
        if not (made and tensors.is_tensor(made[0]) and self.are_watched and self._channel.is_open):
            return
        with self._channel.guard, self._channel.unobserved:
            operands, scalars = _arguments(tensors, args, kwargs)
            if self.listener and not self.is_inside:
                self.listener(shared_name(name), [*operands, *args], draw)
            if draw is not None:
                scalars[DRAW] = draw
                for listener in () if self.is_inside else self.draw_listeners:
                    listener(draw or name)
            self._add(tensors, shared_name(name), operands, scalars, made)

    def forget(self, *tensors: Any) -> None:
        """Report that these no longer hold what they were computed as."""
        for tensor in tensors:
            self._makers.forget(tensor)

    def stand_in(self, twin: Any, tensor: Any) -> None:
        """Report that the program goes on with `twin` in place of an equal tensor."""
        if node := self._makers.get(tensor):
            self._makers.set(twin, node)

    def traced(self, items: Iterable[_Item]) -> list[_Item]:
        """Each with the node that made it."""
        return [x.made_by(self._node_of(x)) for x in items] if self.are_recorded else list(items)

    def use(self, leaves: Iterable[Leaf]) -> None:
        """These are compared in their own right, and so are no results."""
        self.last_values.use(leaf.node for leaf in leaves)

    def marked(self, name: str, operands: Sequence[Leaf] = ()) -> Leaf:
        """A step of training that makes no one tensor, at the line that is running."""
        self.use(operands)
        node = Node(name, [leaf.node for leaf in operands], positions=program_positions())
        return Leaf("", None, node=node if self.are_recorded else None)

    def begin_call(self, inputs: Sequence[Leaf]) -> None:
        if not self._thread.calls:
            self.use(inputs)
            self.last_values.release(self.on_host)
        self._thread.calls.append(False)

    def watch_call(self, is_watched: bool) -> None:
        # A perturbed run needs only the operations outside calls, which make its results.
        is_wanted = self.are_recorded and self._channel.options.rounding is None
        self._thread.calls[-1] = is_watched and is_wanted

    def end_call(self, inputs: Sequence[Leaf] = (), outputs: Sequence[Leaf] = ()) -> list[Leaf]:
        """The outputs, traced. Those of unknown origin are the work of the call as a whole."""
        thread = self._thread
        inside = [thread.latest] if thread.calls.pop() else []
        if not thread.calls:
            self.scopes.hold()
        if not self.are_recorded:
            return list(outputs)
        given = [node for node in (*(leaf.node for leaf in inputs), *inside) if node]
        traced = [leaf.made_by(leaf.node or self._node_of(leaf, given)) for leaf in outputs]
        made = [leaf.node for leaf in traced if leaf.node and not leaf.cached]
        thread.latest = made[0] if made and thread.calls else None
        if not thread.calls:
            self._spare_samples, self._has_run = _SAMPLES_BETWEEN_RUNS, True
            for listener in self.run_listeners:
                listener(made)
            self.last_values.use(made)
            for node in made:
                node.follows_model = True
        return traced

    def behind(self, leaves: Iterable[Leaf], weights: Iterable[Weight] = ()) -> list[Sent]:
        """What must reach the trace before these do."""
        most = _MOST_BEHIND if self._steps.step.in_full else _MOST_BEHIND_BRIEFLY
        found = sent((weight.node for weight in weights), _MOST_BEHIND_BRIEFLY)
        found += sent((leaf.node for leaf in leaves), most)
        thread = self._thread
        if not thread.calls:
            for node in thread.placeholders:  # Each would keep itself alive.
                node.sample = None
            thread.placeholders.clear()
        return [x if self._is_readable(x.value) else replace(x, value=None) for x in found]

    def maker_of(self, tensor: Any) -> Node | None:
        return self._makers.get(tensor)

    def on_host(self, tensor: Any, *, copies: bool = True) -> HostTensor | None:
        """A tensor's values, if it has any."""
        tensors = self._channel.framework_of(tensor)
        with suppress(UnreadableError), self._channel.unobserved:
            if not (tensors and tensors.is_traced(tensor)):
                host = self._channel.to_host(tensor)
                return replace(host, bits=host.bits.copy()) if copies else host
        return None

    @property
    def is_inside(self) -> bool:
        """Whether a call is running."""
        return bool(self._thread.calls)

    def _add(
        self,
        tensors: Tensors,
        name: str,
        operands: Sequence[Any],
        scalars: Settings,
        made: Sequence[Any],
    ) -> None:
        if name in ("cast", "copy") and len(operands) == 1 and made[0] is operands[0]:
            return  # It had nothing to do.
        positions = program_positions()
        nodes = [self._operand(tensors, x, positions) for x in operands if tensors.can_sample(x)]
        follows = not self.is_inside and any(node.follows_model for node in nodes)
        if not (self.is_inside or follows) and len(self._makers) > _MOST_TENSORS:
            self.forget(*made)
            return
        if follows and name not in MOVES:
            self.last_values.use(nodes)
        depth = 1 + max((node.depth for node in nodes), default=0)
        longest = _LONGEST_IN_FUNCTION if self.are_in_function else _LONGEST_CHAIN
        kept = nodes if depth < longest else [n if n.is_sent else None for n in nodes]
        for tensor in (x for x in made if tensors.is_tensor(x) and tensors.can_sample(x)):
            node = Node(name, kept, scalars, positions, depth=depth * (depth < longest))
            node.follows_model = follows
            self._thread.latest = self._describe(node, tensors, tensor)
            if follows and not tensors.is_traced(tensor):
                value = partial(tensors.part, tensor, ())
                self.last_values.add(node, self._steps.step.number, value)

    def _operand(self, tensors: Tensors, tensor: Any, positions: Sequence[Position]) -> Node:
        if node := self._makers.get(tensor) or self._output_with_bits_of(tensors, tensor):
            return node
        # Compiled code and vmap make tensors unseen, but most often from the last that was seen.
        latest = self._thread.latest if self.is_inside else None
        is_computed = latest and (latest.shape == tuple(tensor.shape) or tensors.is_traced(tensor))
        node = Node(CALL, [latest], positions=positions) if is_computed else Node(GIVEN, ())
        return self._describe(node, tensors, tensor)

    def _output_with_bits_of(self, tensors: Tensors, tensor: Any) -> Node | None:
        """What comes out of jit or grad is another object than the one that the model returned."""
        if self.is_inside or tensors.is_traced(tensor) or not self._has_run:
            return None
        self._channel.deliver(lambda: None)  # Compiled code may still be handing its values over.
        outputs = self._steps.step.outputs.get(shape := tuple(tensor.shape))
        host = self.on_host(tensor) if outputs else None
        if not (outputs and host) or (id := outputs.get(Snapshot.of(host).checksum)) is None:
            return None
        node = Node(CALL, (), shape=shape, follows_model=True, is_sent=True, id=id)
        self._makers.set(tensor, node)
        return node

    def _node_of(self, item: Leaf | Weight, given: Sequence[Node] | None = None) -> Node | None:
        if node := self._makers.get(tensor := item.value):
            return node
        tensors = self._channel.framework_of(tensor)
        if tensors is None or not tensors.can_sample(tensor):
            return None
        if isinstance(item, Weight):
            return self._describe(Node(GIVEN, ()), tensors, tensor, is_sampled=False)
        if given is None:
            return self._operand(tensors, tensor, program_positions())
        return self._describe(Node(CALL, given, positions=program_positions()), tensors, tensor)

    def _describe(
        self, node: Node, tensors: Tensors, tensor: Any, *, is_sampled: bool = True
    ) -> Node:
        node.shape, node.dtype = tuple(tensor.shape), tensors.dtype(tensor)
        is_sampled &= dtype_named(node.dtype).kind != "opaque"
        if is_sampled and self._wants_sample(node, is_traced=tensors.is_traced(tensor)):
            node.sample = tensors.copy(tensors.part(tensor, sample_index(node.shape)))
            if node.sample is tensor:
                self._thread.placeholders.append(node)
        self._makers.set(tensor, node)
        return node

    def _wants_sample(self, node: Node, *, is_traced: bool) -> bool:
        if self.is_inside:
            return self._thread.calls[-1]
        if is_traced:
            return self.are_in_function
        self._spare_samples -= 1
        is_small = prod(node.shape) <= _LARGEST_BETWEEN_RUNS and self._spare_samples > 0
        return is_small and (node.follows_model or self._steps.step.in_full)

    def _is_readable(self, sample: Any) -> bool:
        return not any(tensors.is_stale(sample) for tensors in self._channel.frameworks)


def _arguments(
    tensors: Tensors, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A function's tensors, and its numbers and flags by position or by name."""
    operands, scalars = [], {}
    for key, value in (*enumerate(args), *kwargs.items()):
        if tensors.is_tensor(value):
            operands.append(value)
        elif is_a(value, tuple | list) and any(map(tensors.is_tensor, value[:8])):
            operands += filter(tensors.is_tensor, value)
        elif value is not None:
            scalars[str(key)] = value
    return operands, simple_settings(scalars) if scalars else scalars

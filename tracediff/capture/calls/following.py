"""Follows module calls as the program makes them, and hands their tensors on to be logged."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tracediff.capture.arithmetic import Arithmetic
from tracediff.capture.calls import copies, direct_calls
from tracediff.capture.calls.call_log import CallLog, Site
from tracediff.capture.calls.describe import (
    call_positions,
    calling_line,
    labels,
    simple_settings,
)
from tracediff.capture.calls.models import Models, ModuleTree, weights_in, weights_of
from tracediff.capture.calls.place import Place
from tracediff.capture.channel import Channel
from tracediff.capture.injector import Invocation, Replacements
from tracediff.capture.operations.following import Operations
from tracediff.capture.recorder import Modules
from tracediff.capture.tensors.leaves import Leaf, Weight, find_leaves, replace_leaves
from tracediff.capture.tensors.plain import as_array, is_plain
from tracediff.text import dotted
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import ARGUMENT, CASE, QUANTIZES, Call, Role, Settings


@dataclass
class _Frame:
    kind: Modules
    module: Any
    place: Place
    site: Site
    arguments: Mapping[str, Any]
    inputs: Sequence[Leaf]
    turns: Counter[int] = field(default_factory=Counter)
    is_brief: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.random_state: object = None
        self.last_root = Place("", "", ())
        self.case: Settings = {}


class Calls:
    def __init__(self, channel: Channel, operations: Operations, arithmetic: Arithmetic) -> None:
        self._operations, self._arithmetic = operations, arithmetic
        self.models = Models()
        self.log = CallLog(channel)
        self.weight_listeners: list[Callable[[Sequence[Weight]], None]] = []
        self.before_joining: Callable[[], None] = lambda: None
        """Called before a model's running method is watched, which takes the profiler's slot."""
        self._channel = channel
        self._thread = _Thread()
        self._kinds: list[Modules] = []

    def register(self, kind: Modules) -> None:
        """Let a library's modules hold those of a library that is built on it, and the reverse."""
        self._kinds.insert(0 if kind.is_built_on_others else len(self._kinds), kind)
        kind.peers = self._kinds

    def kind_of(self, value: object) -> Modules | None:
        """The library that a module is of. None for any other object."""
        return next((kind for kind in self._kinds if kind.is_module(value)), None)

    @property
    def innermost(self) -> Any | None:
        """The module that is running."""
        frames = self._thread.frames
        return frames[-1].module if frames and self._channel.is_open else None

    @property
    def is_in_brief_call(self) -> bool:
        """Then an eager call need not be reported. It must run within `log.passed_over`."""
        frames = self._thread.frames
        return bool(frames) and frames[0].is_brief

    @property
    def last_root(self) -> Place:
        """The place of the outermost call that began last."""
        return self._thread.last_root

    @property
    def logged(self) -> Call | None:
        """The record of the running call, if it has been made."""
        call, frames = self.log.innermost(threading.get_ident()), self._thread.frames
        return call if call and self.log.depth(threading.get_ident()) == len(frames) else None

    @contextmanager
    def labelled(self, given: Mapping[str, Any], facts: Settings | None = None) -> Iterator[None]:
        """`facts` are kept beside the labels, and play no part in pairing."""
        outer, own = self._thread.case, {CASE + key: item for key, item in labels(given).items()}
        self._thread.case = {**outer, **own, **(facts or {})}
        try:
            yield
        finally:
            self._thread.case = outer

    def open_inputs(self) -> list[Any]:
        """The tensors that the running modules were given."""
        return [leaf.value for frame in self._thread.frames for leaf in frame.inputs]

    def run(
        self,
        kind: Modules,
        module: Any,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        place: Place | None = None,
    ) -> Any:
        """Call `forward(*args, **kwargs)`, and record that as a call of `module`.

        A library that names its modules itself passes the `place`.
        """
        channel = self._channel
        if not channel.is_open or (channel.injector and channel.injector.is_running_a_copy):
            self.passes_over(kind, module)
            return forward(*args, **kwargs)
        if kind.is_eager and self.is_in_brief_call:
            with self.log.passed_over:
                return forward(*args, **kwargs)
        return channel.guard.call(partial(self._run, kind, module, place), forward, *args, **kwargs)

    def watching_inputs(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`forward(*args, **kwargs)` of a lone kernel, with the gradients that leave it watched."""
        channel, frames = self._channel, self._thread.frames
        if not (channel.is_open and len(frames) == 1):
            return forward(*args, **kwargs)
        kind, site, watch = frames[0].kind, frames[0].site, None
        with channel.guard, channel.unobserved:
            given = self._leaves(
                kind, kind.arguments(frames[0].module, args, kwargs), objects=False
            )
            leaves = list({id(leaf.value): leaf for leaf in reversed(given)}.values())[::-1]
            if tensors := next(filter(None, (channel.framework_of(x.value) for x in leaves)), None):
                own = [leaf for leaf in leaves if tensors.is_tensor(leaf.value)]
                receivers = [partial(self._receive_input_gradient, site, x.slot) for x in own]
                watch = tensors.watch_inputs([leaf.value for leaf in own], receivers)
                for leaf in own:
                    if id(leaf.value) in watch.stand_ins:
                        self._operations.stand_in(watch.stand_ins[id(leaf.value)], leaf.value)
                args, kwargs = channel.replaced((args, kwargs), watch.stand_ins)
        result = forward(*args, **kwargs)
        with channel.guard, channel.unobserved:
            if watch:
                watch.end([leaf.value for leaf in self._leaves(kind, result, objects=True)])
        return result

    def _receive_input_gradient(self, site: Site, slot: str, gradient: Any) -> Any:
        with self._channel.guard:
            self._channel.deliver(
                partial(self.log.kernel_gradient, site, Role.INPUT), [Leaf(slot, gradient)]
            )
        return gradient

    def passes_over(self, kind: Modules, module: Any) -> None:
        """Report a call that is not recorded. In a forked child, that leaves the verdict open."""
        if self._channel.is_forked and next(iter(kind.weights(module)), None):
            self._channel.children.notice_run()

    def enter(
        self,
        kind: Modules,
        module: Any,
        arguments: Mapping[str, Any],
        place: Place | None = None,
        *,
        drew: bool = False,
    ) -> Replacements:
        frames, operations = self._thread.frames, self._operations
        place = place or self._next_place(kind, module)
        for listener in self.weight_listeners:
            listener(place.weights)
        # Every layer is handed the same cache object, so only the root looks inside objects.
        with self._channel.unobserved:
            inputs = operations.traced(self._leaves(kind, arguments, objects=not frames))
            weights = place.weights if frames else operations.traced(place.weights)
            self._arithmetic.given(place.weights, inputs)
        parameters = [weight for weight in place.weights if weight.role is Role.PARAMETER]
        positions = call_positions(kind.forward(module)) if operations.are_recorded else ()
        called_at = place.origin and place.origin[0]
        site = Site(
            root=place.root,
            path=place.path,
            caller=frames[-1].place.path if frames else "",
            type=kind.type_name(module),
            kind=_kind_of_call(kind, module, place),
            settings=simple_settings(kind.attributes(module))
            | simple_settings(arguments, prefix=ARGUMENT)
            | dict({} if frames else self._thread.case),
            source="{}:{}".format(*called_at) if called_at else calling_line(),
            positions=place.origin or positions,
            precision=self._coarsest(
                kind.precision() or kind.precision_of(module),
                inputs if kind.are_kernels else parameters,
            ),
            products=self._products(kind, module, inputs, place.weights),
            is_loss=kind.is_loss(module),
            is_immutable=kind.immutable,
            thread=threading.get_ident(),
        )
        if not (frames or kind.are_kernels):
            self._thread.last_root = Place(place.root, place.path, ())
        frames.append(_Frame(kind, module, place, site, arguments, inputs))
        begin = partial(self.log.begin, site, self.drew() or drew)
        operations.begin_call(inputs)
        fed = self._channel.exchange(begin, operations.behind(inputs, weights), weights, inputs)
        is_deferred = self.log.depth(site.thread) < len(frames)
        if len(frames) == 1 and not (is_deferred or self._channel.is_replay):
            frames[0].is_brief = self.log.is_brief(site.thread)
        operations.watch_call(is_deferred or self.log.keeps_operations(site.thread))
        return fed

    def exit(
        self, result: Any, *, drew: bool = False, left: Mapping[str, Any] | None = None
    ) -> Any:
        """End the innermost call. The program must go on with the result that this returns.

        `left` are the arguments as the call left them, if `enter` was given only copies.
        """
        frame = self._thread.frames.pop()
        with self._channel.unobserved:
            outputs = self._leaves(frame.kind, result, objects=True)
            if not self._thread.frames:
                outputs += self._plain_results(frame.kind, result)
            outputs = self._operations.end_call(frame.inputs, outputs)
            arguments = self._changeable(frame.kind, left or frame.arguments)
            watched = self._watch_gradients(frame.site, outputs)
        slots = frozenset(leaf.slot for leaf in outputs if id(leaf.value) in watched)
        end = partial(self.log.end, frame.site, self.drew() or drew, slots)
        # A gradient must pass through the watched tensors, so a replay replaces those.
        if self._channel.injector:
            outputs = [replace(x, value=watched.get(id(x.value), x.value)) for x in outputs]
        fed = self._channel.exchange(end, self._operations.behind(outputs), outputs, arguments)
        if not self._thread.frames:
            self._report_statistics(frame)
        return self._channel.replaced(replace_leaves(result, watched) if watched else result, fed)

    def abort(self) -> None:
        self._operations.end_call()
        self._channel.deliver(partial(self.log.abort, self._thread.frames.pop().site))

    def drawn(self, key: Any) -> None:
        """Report a random draw, in a framework that has no random state."""
        self._channel.deliver(lambda _: self.log.mark_draw(), [Leaf("", key)])

    def add_settings(self, **settings: Any) -> None:
        """Report settings of the running call that are no attribute or argument of its module."""
        add = partial(self.log.add_settings, threading.get_ident(), simple_settings(settings))
        self._channel.deliver(add)

    def quantizes(self, bits: int, block: int, eps: float | None = None) -> None:
        """Report that the running call quantises its activations, or what it keeps in a cache.

        `block` neighbours share a scale: 0 for a whole tensor, -1 for a row. A float has an `eps`.
        """
        if self._thread.frames:
            given = {"bits": bits, "block": block, "eps": eps}
            self.add_settings(**{QUANTIZES + key: value for key, value in given.items()})

    def rounds(self, dtype: str) -> None:
        """Report that the running call has run a kernel that rounds float32 to this type."""
        if self._thread.frames:
            self._channel.deliver(partial(self.log.add_products, threading.get_ident(), dtype))

    def drew(self) -> bool:
        """Whether a random number was drawn since this was last asked."""
        with self._channel.unobserved:
            state = [tensors.random_state() for tensors in self._channel.frameworks]
        before, self._thread.random_state = self._thread.random_state, state
        return before != state

    def _run(
        self,
        kind: Modules,
        module: Any,
        place: Place | None,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if place is None and not (self._thread.frames or kind.are_kernels):
            place = self._place_of_outermost(kind, module)
        place = place or self._next_place(kind, module)
        call = Invocation(kind, module, forward, args, kwargs, place)
        if self._channel.injector:
            # A gradient is named by these very tensors, which the replay may now replace.
            for listener in self.weight_listeners:
                listener(place.weights)
            return self._channel.injector.run(call)
        self.enter(kind, module, call.arguments, call.place)
        try:
            result = forward(*args, **kwargs)
        except BaseException:
            self.abort()
            raise
        return self.exit(result)

    def _plain_results(self, kind: Modules, result: Any) -> list[Leaf]:
        is_tensor = self._channel.is_tensor
        found = find_leaves(result, lambda x: is_tensor(x) or is_plain(x), is_module=kind.is_module)
        plain = (leaf for leaf in found if not (is_tensor(leaf.value) or leaf.cached))
        arrays = (Leaf(leaf.slot, as_array(leaf.value), is_plain=True) for leaf in plain)
        return [leaf for leaf in arrays if leaf.value.size]

    def _report_statistics(self, frame: _Frame) -> None:
        kind, place = frame.kind, frame.place
        if frame.is_brief and not self._channel.steps.step.in_full:
            return
        if not kind.immutable and any(weight.role is Role.BUFFER for weight in place.weights):
            weights = weights_in(kind, frame.module, place.root, place.path)
            self._channel.deliver(self.log.weights.notice_statistics, weights)

    def _changeable(self, kind: Modules, arguments: Mapping[str, Any]) -> list[Leaf]:
        """The arguments to look at again after a call."""
        if kind.immutable or (self._thread.frames and not kind.are_kernels):
            return []
        leaves = self._leaves(kind, arguments, objects=True)
        owners = map(self._channel.framework_of, (leaf.value for leaf in leaves))
        return [
            x
            for x, owner in zip(leaves, owners, strict=True)
            if not (owner and owner.immutable and kind.are_kernels)
        ]

    def _next_place(self, kind: Modules, module: Any) -> Place:
        frames = self._thread.frames
        if kind.are_kernels:
            name = kind.type_name(module)
            caller = frames[-1].place if frames else Place(name, "", ())
            return Place(caller.root, dotted(caller.path, name), (), caller.tree)
        if all(frame.kind.are_kernels for frame in frames):
            return self._place(kind, module)
        return self._inner_place(kind, module)

    def _place(self, kind: Modules, module: Any, model: Any = None) -> Place:
        model = module if model is None else model
        tree = ModuleTree(kind, model)
        root = self.models.label(kind, model)
        return Place(root, tree.path_of(module), weights_of(kind, tree.modules, root), tree)

    def _place_of_outermost(self, kind: Modules, module: Any) -> Place | None:
        """None if the module turns out to be inside a call, which has then been entered."""
        owners = list(direct_calls.running_owners(kind, module))
        if owners:
            self.before_joining()
        model = self.models.owner_of(kind, owners[0][0] if owners else module)
        if model is None and owners:
            model = owners[0][0]
        for owner, frame in owners:
            if direct_calls.is_forward(kind, owner, frame) and direct_calls.can_watch_returns():
                arguments = direct_calls.untouched_arguments(frame)
                self.enter(kind, owner, arguments, self._place(kind, owner, model))
                direct_calls.on_return(frame, self.exit, self._channel.guard)
                return None
        return self._place(kind, module, model)

    def _inner_place(self, kind: Modules, module: Any) -> Place:
        caller = self._thread.frames[-1]
        root, tree = caller.place.root, caller.place.tree or ModuleTree(caller.kind, caller.module)
        if module not in tree and kind.immutable:
            original = copies.original_of(kind, module, caller.module, caller.turns)
            if original is not None and original in tree:
                path = tree.path_of(original, caller.place.path, caller.turns[id(original)])
                caller.turns[id(original)] += 1
                tree.adopt(kind, module, path)
                return Place(root, path, (), tree)
        if module not in tree or tree.is_helper_elsewhere(module, caller.place.path):
            # Made on the spot, or kept where the framework does not look.
            name = type(module).__name__
            if earlier := caller.turns[id(type(module))]:
                name += f"_{earlier}"
            caller.turns[id(type(module))] += 1
            path = dotted(caller.place.path, name)
            weights = weights_in(kind, module, root, path)
            tree.adopt(kind, module, path, is_helper=not weights)
            return Place(root, path, weights, tree)
        path = tree.path_of(module, caller.place.path, caller.turns[id(module)])
        caller.turns[id(module)] += 1
        # Some modules get their weights only after the root began.
        own = () if kind.immutable else kind.weights(module)
        return Place(root, path, [Weight(root, dotted(path, n), v, r) for n, v, r in own], tree)

    def _leaves(self, kind: Modules, value: Any, *, objects: bool) -> list[Leaf]:
        is_tensor, contents = self._channel.is_tensor, kind.contents if objects else None
        return find_leaves(value, is_tensor, is_module=kind.is_module, contents=contents)

    def _watch_gradients(self, site: Site, outputs: Iterable[Leaf]) -> dict[int, Any]:
        """For the id of each output that has a gradient, the tensor to use in its place."""
        watched = {}
        is_lone_kernel = site.kind == "kernel" and not self._thread.frames
        for leaf in outputs if self._channel.options.activation_grads or is_lone_kernel else ():
            tensors = self._channel.framework_of(leaf.value)
            if tensors and not leaf.cached and id(leaf.value) not in watched:
                receive = partial(self._receive_gradient, site, leaf.slot)
                if (twin := tensors.watch_gradient(leaf.value, receive)) is not None:
                    watched[id(leaf.value)] = twin
                    self._operations.stand_in(twin, leaf.value)
        return watched

    def _receive_gradient(self, site: Site, slot: str, gradient: Any) -> Any:
        def log(leaves: Sequence[Leaf]) -> None:
            self.log.output_gradient(site, leaves[0])

        with self._channel.guard:
            return self._channel.exchange(log, [Leaf(slot, gradient)]).get(id(gradient), gradient)
        return gradient

    def _products(
        self, kind: Modules, module: Any, inputs: Sequence[Leaf], weights: Sequence[Weight]
    ) -> str:
        given, own = [leaf.value for leaf in inputs], [weight.value for weight in weights]
        if self._thread.frames or next(iter(kind.children(module)), None) is None:
            return self._channel.products(given, own)
        # A model is handed all its layers' weights, which here only tell the device.
        return self._channel.products([*given, *own[:1]])

    def _coarsest(self, setting: str, operands: Iterable[Leaf | Weight]) -> str:
        """Narrower floats than these are widened before anything is computed from them."""
        names = {setting, *(self._channel.dtype_of(operand.value) for operand in operands)}
        floats = sorted(n for n in names if 0 < dtype_named(n).eps <= dtype_named("bfloat16").eps)
        return max(floats, key=lambda name: dtype_named(name).eps, default="")


def _kind_of_call(kind: Modules, module: Any, place: Place) -> str:
    if kind.are_kernels:
        return "kernel"
    if place.origin:
        return "function"
    return "anonymous" if place.tree and place.tree.is_helper(module) else "module"

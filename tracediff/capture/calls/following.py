"""Follows module calls as the program makes them, and hands their tensors on to be logged."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tracediff.capture.calls import copies, direct_calls
from tracediff.capture.calls.call_log import CallLog, Site
from tracediff.capture.calls.describe import calling_line, labels, simple_settings
from tracediff.capture.calls.models import Models, ModuleTree, weights_in
from tracediff.capture.feeder import Invocation, Replacements
from tracediff.capture.recorder import Modules
from tracediff.capture.tensors.leaves import Leaf, Weight, find_leaves, replace_leaves
from tracediff.text import dotted
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import CASE, Call, Role, Settings

if TYPE_CHECKING:
    from tracediff.capture.session import Session


@dataclass(frozen=True)
class Place:
    """Where a module stands in its model, and the weights that this call is the first to use."""

    root: str
    path: str
    weights: Sequence[Weight]
    tree: ModuleTree | None = None


@dataclass
class _Frame:
    kind: Modules
    module: Any
    place: Place
    site: Site
    arguments: Mapping[str, Any]
    inputs: Sequence[Leaf]
    turns: Counter[int] = field(default_factory=Counter)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []
        self.random_state: object = None
        self.last_root = Place("", "", ())
        self.case: Settings = {}


class Calls:
    def __init__(self, session: "Session") -> None:
        self.models = Models()
        self.log = CallLog(session.tape)
        self.weight_listeners: list[Callable[[Sequence[Weight]], None]] = []
        self._session = session
        self._thread = _Thread()

    @property
    def innermost(self) -> Any | None:
        """The module that is running."""
        frames = self._thread.frames
        return frames[-1].module if frames and self._session.is_open else None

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
    def labelled(self, given: Mapping[str, Any]) -> Iterator[None]:
        outer = self._thread.case
        self._thread.case = {**outer, **{CASE + key: item for key, item in labels(given).items()}}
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
        session = self._session
        if not session.is_open or (session.feeder and session.feeder.is_running_a_copy):
            return forward(*args, **kwargs)
        return session.guard.call(partial(self._run, kind, module, place), forward, *args, **kwargs)

    def enter(
        self,
        kind: Modules,
        module: Any,
        arguments: Mapping[str, Any],
        place: Place | None = None,
        *,
        drew: bool = False,
    ) -> Replacements:
        frames = self._thread.frames
        place = place or self._next_place(kind, module)
        for listener in self.weight_listeners:
            listener(place.weights)
        # Every layer is handed the same cache object, so only the root looks inside objects.
        inputs = self._leaves(kind, arguments, objects=not frames)
        parameters = [weight for weight in place.weights if weight.role is Role.PARAMETER]
        site = Site(
            root=place.root,
            path=place.path,
            caller=frames[-1].place.path if frames else "",
            type=kind.type_name(module),
            kind=_kind_of_call(kind, module, place),
            settings=simple_settings(kind.attributes(module))
            | simple_settings(arguments, prefix="argument.")
            | dict({} if frames else self._thread.case),
            source=calling_line(),
            precision=self._coarsest(kind.precision(), inputs if kind.are_kernels else parameters),
            is_loss=kind.is_loss(module),
            thread=threading.get_ident(),
        )
        if not (frames or kind.are_kernels):
            self._thread.last_root = Place(place.root, place.path, ())
        frames.append(_Frame(kind, module, place, site, arguments, inputs))
        begin = partial(self._begin, site, self.drew() or drew, kind.immutable)
        return self._session.exchange(begin, place.weights, inputs)

    def exit(
        self, result: Any, *, drew: bool = False, left: Mapping[str, Any] | None = None
    ) -> Any:
        """End the innermost call. The program must go on with the result that this returns.

        `left` are the arguments as the call left them, if `enter` was given only copies.
        """
        frame = self._thread.frames.pop()
        outputs = self._leaves(frame.kind, result, objects=True)
        arguments = self._changeable(frame.kind, left or frame.arguments)
        watched = self._watch_gradients(frame.site, outputs)
        slots = frozenset(leaf.slot for leaf in outputs if id(leaf.value) in watched)
        end = partial(self.log.end, frame.site, self.drew() or drew, slots)
        # A gradient must pass through the watched tensors, so a replay replaces those.
        twins = [replace(leaf, value=watched.get(id(leaf.value), leaf.value)) for leaf in outputs]
        fed = self._session.exchange(end, twins if self._session.feeder else outputs, arguments)
        return self._session.replaced(replace_leaves(result, watched) if watched else result, fed)

    def abort(self) -> None:
        self._session.deliver(partial(self.log.abort, self._thread.frames.pop().site))

    def drew(self) -> bool:
        """Whether a random number was drawn since this was last asked."""
        state = [tensors.random_state() for tensors in self._session.frameworks]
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
        if self._session.feeder:
            return self._session.feeder.run(call)
        self.enter(kind, module, call.arguments, call.place)
        try:
            result = forward(*args, **kwargs)
        except BaseException:
            self.abort()
            raise
        return self.exit(result)

    def _begin(
        self, site: Site, drew: bool, renew: bool, weights: Sequence[Weight], inputs: Sequence[Leaf]
    ) -> None:
        step = self._session.tape.step
        if not (renew or step.updated):
            # Copying a large model to the host once a step is enough.
            weights = [w for w in weights if (w.root, w.name) not in step.weights]
        self.log.begin(site, drew, weights, inputs)

    def _changeable(self, kind: Modules, arguments: Mapping[str, Any]) -> list[Leaf]:
        """The arguments to look at again after a call."""
        if kind.immutable or (self._thread.frames and not kind.are_kernels):
            return []
        leaves = self._leaves(kind, arguments, objects=True)
        owners = map(self._session.framework_of, (leaf.value for leaf in leaves))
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
        return Place(root, tree.path_of(module), weights_in(kind, model, root), tree)

    def _place_of_outermost(self, kind: Modules, module: Any) -> Place | None:
        """None if the module turns out to be inside a call, which has then been entered."""
        owners = list(direct_calls.running_owners(kind, module))
        model = self.models.owner_of(kind, owners[0][0] if owners else module)
        if model is None and owners:
            model = owners[0][0]
        for owner, frame in owners:
            if direct_calls.is_forward(kind, owner, frame) and direct_calls.can_watch_returns():
                arguments = direct_calls.untouched_arguments(frame)
                self.enter(kind, owner, arguments, self._place(kind, owner, model))
                direct_calls.on_return(frame, self.exit, self._session.guard)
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
        is_tensor, contents = self._session.is_tensor, kind.contents if objects else None
        return find_leaves(value, is_tensor, is_module=kind.is_module, contents=contents)

    def _watch_gradients(self, site: Site, outputs: Iterable[Leaf]) -> dict[int, Any]:
        """For the id of each output that has a gradient, the tensor to use in its place."""
        watched = {}
        for leaf in outputs if self._session.options.activation_grads else ():
            tensors = self._session.framework_of(leaf.value)
            if tensors and not leaf.cached and id(leaf.value) not in watched:
                receive = partial(self._receive_gradient, site, leaf.slot)
                if (twin := tensors.watch_gradient(leaf.value, receive)) is not None:
                    watched[id(leaf.value)] = twin
        return watched

    def _receive_gradient(self, site: Site, slot: str, gradient: Any) -> Any:
        def log(leaves: Sequence[Leaf]) -> None:
            self.log.output_gradient(site, leaves[0])

        with self._session.guard:
            return self._session.exchange(log, [Leaf(slot, gradient)]).get(id(gradient), gradient)
        return gradient

    def _coarsest(self, setting: str, operands: Iterable[Leaf | Weight]) -> str:
        """Narrower floats than these are widened before anything is computed from them."""
        names = {setting, *(self._session.dtype_of(operand.value) for operand in operands)}
        floats = sorted(n for n in names if 0 < dtype_named(n).eps <= dtype_named("bfloat16").eps)
        return max(floats, key=lambda name: dtype_named(name).eps, default="")


def _kind_of_call(kind: Modules, module: Any, place: Place) -> str:
    if kind.are_kernels:
        return "kernel"
    return "anonymous" if place.tree and place.tree.is_helper(module) else "module"

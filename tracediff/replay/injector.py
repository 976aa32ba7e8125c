"""Puts the reference's values into the running candidate, as its plan says."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from tracediff.capture.calls.place import Place
from tracediff.capture.injector import Injector, Invocation, Replacements
from tracediff.capture.recorder import Tensors
from tracediff.capture.session import Session
from tracediff.capture.tensors.leaves import Leaf, Weight, find_leaves
from tracediff.errors import TracediffError
from tracediff.replay.feeds import Feed
from tracediff.replay.inputs import Key, key_of
from tracediff.replay.plan import Plan
from tracediff.replay.stress import stressed
from tracediff.text import listed
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Call, Entry, Role
from tracediff.trace.stages import Stage

_FULL = "float32"


class PlannedInjector(Injector):
    def __init__(self, plan: Plan, other_inputs: Sequence[str], session: Session) -> None:
        self._other_inputs = other_inputs
        self._plan = plan
        self._mode = plan.mode
        self._session = session
        self._fed: set[Key] = set()
        self._threads: dict[tuple[str, str], int] = {}
        self._main: tuple[Any, Feed] | None = None

    def run(self, call: Invocation) -> Any:
        calls = self._session.calls
        is_root = calls.innermost is None
        with ExitStack() as afterwards:
            if is_root:
                afterwards.enter_context(self._alone_in(call.place))
                self._stop_rounding_products()
                call = self._with_given(call, afterwards)
            self._main = None
            replacements = calls.enter(call.kind, call.module, call.arguments, call.place)
            logged, main = calls.logged, self._main
            try:
                call = self._with_replacements(call, replacements, afterwards)
                variants = self._stress(call, *main) if main and self._mode.stress else ()
                result = call.forward(*call.args, **call.kwargs)
            except BaseException:
                calls.abort()
                raise
            result = calls.exit(result)
        if logged and variants:
            self._session.deliver(partial(self._add_variants, logged), variants)
        return result

    def given(self, weights: Sequence[Weight]) -> Replacements:
        return self._given(weights, self._session.steps.step.number)

    def replacements(
        self, entries: Sequence[Entry], items: Sequence[Leaf | Weight]
    ) -> Replacements:
        by_name = {_name(entry): entry for entry in entries}
        recorded = [(by_name[_name(item)], item.value) for item in items if _name(item) in by_name]
        found: dict[int, Any] = {}
        for entry, value in recorded:
            tensors = self._session.framework_of(value)
            if tensors and id(value) not in found and (feed := self._plan.after(entry)):
                found[id(value)] = self._substitute(tensors, value, feed)
                if entry is entries[0] and entry.role is Role.INPUT:
                    self._main = found[id(value)], feed
        for entry, value in recorded:
            # A tied weight, or one tensor passed twice, is replaced under all its names.
            if id(value) in found and self._plan.is_paired(entry):
                self._session.steps.writer.mark_fed(entry)
                self._fed.add(key_of(entry))
        return found

    def finish(self) -> None:
        self._session.steps.writer.add_environment({"replay": asdict(self._mode)})
        if self._other_inputs:
            names = listed(self._other_inputs)
            self._session.note(f"the program's own {names} differed; the replay replaced that")
        for note in self._plan.why_not_isolated(self._fed) if self._mode.isolate else ():
            self._session.note(note)

    @contextmanager
    def _alone_in(self, place: Place) -> Iterator[None]:
        """Tensors are known by their turn, which two threads in one model would take by chance."""
        key, thread = (place.root, place.path), threading.get_ident()
        if self._threads.setdefault(key, thread) != thread:
            raise TracediffError(
                f"several threads run {place.root} at once, and a replay can feed only one."
            )
        try:
            yield
        finally:
            self._threads.pop(key, None)

    def _stop_rounding_products(self) -> None:
        """Only now, after the program has set its own flags. It lasts into the backward pass."""
        for tensors in self._session.frameworks if self._mode.upcast else ():
            tensors.use_true_float32()

    def _with_given(self, call: Invocation, afterwards: ExitStack) -> Invocation:
        """The model's inputs and weights, replaced before they are recorded."""
        step, place = self._session.steps.step, call.place
        number = step.number + step.updated
        occurrence = 0 if step.updated else step.occurrences[place.root, place.path]
        key = Key(number, Stage.INPUTS, Role.INPUT, place.root, place.path, "", occurrence)
        leaves = self._leaves(call.arguments, call)
        inputs = self._substitutes((x.value, key._replace(slot=x.slot)) for x in leaves)
        if weights := self._given(place.weights, number):
            afterwards.callback(call.kind.assign(call.module, weights))
            renewed = [replace(w, value=weights.get(id(w.value), w.value)) for w in place.weights]
            call = replace(call, place=replace(place, weights=renewed))
        return self._with_arguments(call, inputs)

    def _with_replacements(
        self, call: Invocation, replacements: Replacements, afterwards: ExitStack
    ) -> Invocation:
        """The same, and each inner call's inputs, replaced once they have been recorded."""
        if self._mode.upcast:
            weights = [weight.value for weight in call.place.weights]
            values = [*weights, *(leaf.value for leaf in self._leaves(call.arguments, call))]
            cast = (
                (value, self._upcast(value)) for value in values if id(value) not in replacements
            )
            replacements = {**{id(a): b for a, b in cast if a is not b}, **replacements}
            if own := {id(w): replacements[id(w)] for w in weights if id(w) in replacements}:
                afterwards.callback(call.kind.assign(call.module, own))
                changed = (w for w in call.place.weights if id(w.value) in own)
                renewed = [replace(w, value=own[id(w.value)]) for w in changed]
                self._session.deliver(self._session.calls.log.weights.notice_replaced, renewed)
            afterwards.enter_context(call.kind.full_precision())
        return self._with_arguments(call, replacements)

    def _with_arguments(self, call: Invocation, replacements: Replacements) -> Invocation:
        args, kwargs = self._session.replaced((call.args, call.kwargs), replacements)
        forward = call.forward
        if call.kind.are_kernels and replacements:
            leaves = self._leaves(call.arguments, call)
            swaps = [
                (x.value, replacements[id(x.value)]) for x in leaves if id(x.value) in replacements
            ]
            forward = partial(self._writing_back, swaps, forward)
        return replace(call, forward=forward, args=args, kwargs=kwargs)

    def _writing_back(
        self,
        swaps: Sequence[tuple[Any, Any]],
        kernel: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """What a kernel writes into a replaced argument must still reach its caller."""
        owned = [(t, *swap) for swap in swaps if (t := self._session.framework_of(swap[0]))]
        mutable = [(tensors, own, given) for tensors, own, given in owned if not tensors.immutable]
        before = [self._checksum(given) for _, _, given in mutable]
        result = kernel(*args, **kwargs)
        for (tensors, own, given), checksum in zip(mutable, before, strict=True):
            if self._checksum(given) != checksum and own.shape == given.shape:
                tensors.write_into(own, given)
        return result

    def _checksum(self, value: Any) -> str | None:
        snapshot = self._session.steps.snapshot(value)
        return snapshot.checksum if snapshot else None

    def _given(self, weights: Iterable[Weight], step: int) -> Replacements:
        if self._mode.weights:  # With a node of its own, a weight is known by it after it is fed.
            weights = self._session.operations.traced(weights)
        keys = ((w.value, Key(step, Stage.PARAMETERS, w.role, w.root, w.name)) for w in weights)
        return self._substitutes(keys)

    def _substitutes(self, values: Iterable[tuple[Any, Key]]) -> Replacements:
        return {
            id(value): self._substitute(tensors, value, feed)
            for value, key in values
            if (tensors := self._session.framework_of(value)) and (feed := self._plan.given(key))
        }

    def _substitute(self, tensors: Tensors, value: Any, feed: Feed) -> Any:
        """In float32 under an upcast, or the reference's values would be rounded on the way in."""
        return self._in_place_of(
            value, tensors.substitute, self._upcast(value), feed.values, feed.where
        )

    def _in_place_of(self, value: Any, make: Callable[..., Any], *arguments: Any) -> Any:
        """The replay's own work is on no line of the program."""
        with self._session.unobserved:
            made = make(*arguments)
        self._session.operations.stand_in(made, value)
        return made

    def _upcast(self, value: Any) -> Any:
        tensors = self._session.framework_of(value)
        if not (tensors and self._mode.upcast):
            return value
        if tensors.as_quantized(value):
            return value
        is_half = dtype_named(tensors.dtype(value)).eps > dtype_named(_FULL).eps
        return self._in_place_of(value, tensors.convert, value, _FULL) if is_half else value

    def _stress(self, call: Invocation, main: Any, feed: Feed) -> Sequence[Leaf]:
        tensors = self._session.framework_of(main)
        if tensors is None or call.kind.are_kernels or dtype_named(tensors.dtype(main)).is_exact:
            return []
        self.is_running_a_copy = True
        try:
            with self._session.unobserved:
                return list(stressed(self._session, call, tensors, main, feed))
        except Exception as error:  # Anything may be in a module that cannot be copied.
            kind = type(call.module).__name__
            self._session.note(f"not stressed: a copy of {kind} raised {type(error).__name__}")
            return []
        finally:
            self.is_running_a_copy = False

    def _add_variants(self, call: Call, variants: Sequence[Leaf]) -> None:
        steps = self._session.steps
        about = {key: getattr(call, key) for key in ("root", "path", "occurrence")}
        about |= {"role": Role.STRESS, "call": call.id}
        for leaf in variants:
            if snapshot := steps.snapshot(leaf.value):
                name = f"{call.path}:stress.{leaf.slot}"
                steps.add(name, Stage.ACTIVATIONS, snapshot, slot=leaf.slot, **about)

    def _leaves(self, arguments: Mapping[str, Any], call: Invocation) -> list[Leaf]:
        leaves = find_leaves(arguments, self._session.is_tensor, is_module=call.kind.is_module)
        return [leaf for leaf in leaves if not leaf.cached]


def _name(item: Entry | Leaf | Weight) -> tuple[str, ...]:
    """What tells apart the tensors that are recorded at one moment."""
    if isinstance(item, Weight):
        return item.root, item.name, str(item.slot)
    if isinstance(item, Entry) and item.call is None:
        return item.root, item.path, item.slot
    return (item.slot,)

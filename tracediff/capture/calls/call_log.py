"""Writes module calls to the trace, as their values come to exist."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tracediff.capture.calls.describe import original_path
from tracediff.capture.calls.kept import KeptResults
from tracediff.capture.calls.left_out import LeftOut
from tracediff.capture.calls.scopes import RunningCode
from tracediff.capture.calls.weight_log import WeightLog
from tracediff.capture.channel import Channel, Nesting
from tracediff.capture.operations.node import Position
from tracediff.capture.operations.operation_log import Sent
from tracediff.capture.step_writer import Snapshot
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.text import dotted, listed
from tracediff.trace.model import CHANGED, WRAPPER, Call, Entry, Role, Settings
from tracediff.trace.stages import Stage

_FIRST_RUNS, _LATER_RUNS = 8, 2
"""How many calls of a module keep their operations: in the first step, and in each other."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Site:
    """A call as the program's code made it. Compiled code runs one site many times."""

    root: str
    path: str
    caller: str
    """The path of the module that made the call."""
    type: str
    kind: str
    settings: Settings
    source: str
    positions: Sequence[Position | None]
    """Where it is called and where it returns, if lines are recorded."""
    precision: str
    products: str = ""
    is_loss: bool
    is_immutable: bool
    thread: int


@dataclass
class _OpenCall:
    site: Site
    call: Call | None
    keeps_tensors: bool = False
    input_checksums: dict[str, str] = field(default_factory=dict)


class CallLog:
    def __init__(self, channel: Channel) -> None:
        steps = channel.steps
        self.paths_seen: dict[str, None] = {}
        self.weights = WeightLog(channel)
        self.passed_over = Nesting()
        """Within `with`, this thread runs a call inside a brief one, and nothing follows it."""
        self.floors: Mapping[str, tuple[float, float]] = {}
        """By slot, those of the outputs of the case that is being swept."""
        self._steps = steps
        self._kept = KeptResults()
        self._left_out = LeftOut(steps.options)
        self._stacks: dict[int, list[_OpenCall]] = defaultdict(list)
        self._last_run: Call | None = None
        self._drew = False
        self._has_modules = False
        self._awaiting_gradient: dict[tuple[Site, str], list[Entry]] = {}
        self._of_kernels: dict[tuple[Site, Role, str], list[Entry]] = {}
        """The tensors of lone kernels in this step, whose backward pass may come at any time."""
        steps.step_listeners.append(lambda _: self._of_kernels.clear())
        self._watched: dict[tuple[str, str, str | None], Entry] = {}
        self._received: set[int] = set()

    def depth(self, thread: int) -> int:
        return len(self._stacks[thread])

    def innermost(self, thread: int) -> Call | None:
        stack = self._stacks[thread]
        return stack[-1].call if stack and not self.passed_over.depth else None

    def is_brief(self, thread: int) -> bool:
        """Of a root that has just begun: whether no call inside it will be kept."""
        call = self.innermost(thread)
        return call.brief if call else not self._steps.step.in_full

    def keeps_operations(self, thread: int) -> bool:
        """Of the innermost call. A module's first runs show what all of them do."""
        opened = self._stacks[thread][-1]
        if not (opened.call and opened.keeps_tensors and self._steps.wants(Stage.ACTIVATIONS)):
            return False
        return opened.call.occurrence < self._runs_with_operations and not opened.call.brief

    def may_keep_operations(self, root: str, path: str) -> bool:
        """The same for a call that is about to begin."""
        is_early = self._steps.step.occurrences[root, path] < self._runs_with_operations
        return is_early and self._steps.wants(Stage.ACTIVATIONS)

    @property
    def _runs_with_operations(self) -> int:
        return _LATER_RUNS if self._steps.step.number else _FIRST_RUNS

    def begin(
        self,
        site: Site,
        drew: bool,
        behind: Sequence[Sent],
        weights: Sequence[Weight],
        inputs: Sequence[Leaf],
    ) -> None:
        steps, stack = self._steps, self._stacks[site.thread]
        if not stack:
            self._left_out.mark_given(behind, weights, inputs)
        steps.add_operations(behind)
        if not (stack or steps.backward_passes):
            self.weights.notice_update(weights)
            steps.begin_step_if_updated()
            self.weights.add_sample(site.root, site.path, weights)
            steps.step.has_calls = True
            self._drew = drew = False
            self._has_modules |= site.kind != "kernel"
            # Later steps are cut short because a model is large. A kernel's cases all count.
            steps.step.in_full |= not (self._has_modules or steps.options.chooses_steps)
        is_brief = not stack and (not steps.step.in_full or self.weights.has_run_enough(site.root))
        is_within_unkept = stack and (stack[-1].call is None or stack[-1].call.brief)
        if steps.backward_passes or is_within_unkept or (is_brief and not steps.keeps_briefs):
            stack.append(_OpenCall(site, None))
            self._drew |= drew
            return
        self._drew |= drew
        parent = self.innermost(site.thread)
        path = _path_under(parent, site)
        self.paths_seen[path] = None
        if not is_brief:
            # Copying a large model to the host once a step is enough.
            known = {} if site.is_immutable else steps.step.weights
            self.weights.add([w for w in weights if (w.root, w.name) not in known])
        call = steps.writer.add_call(
            parent=parent and parent.id,
            step=steps.step.number,
            root=site.root,
            path=path,
            type=site.type,
            kind=site.kind,
            occurrence=steps.step.count(site.root, path),
            settings=self._left_out.settings(site.settings),
            source=original_path(site.source),
            lines=() if is_brief else tuple(x and steps.operations.line(x) for x in site.positions),
            precision=site.precision,
            products=site.products,
            brief=is_brief,
        )
        self._last_run = self._last_run if stack else call
        selected = steps.options.keeps_depth(len(stack)) and steps.options.keeps_path(path)
        opened = _OpenCall(site, call, keeps_tensors=selected or not stack)
        stack.append(opened)
        if opened.keeps_tensors:
            self._add_inputs(opened, call, inputs)

    def end(
        self,
        site: Site,
        drew: bool,
        watched: frozenset[str],
        behind: Sequence[Sent],
        outputs: Sequence[Leaf],
        arguments: Sequence[Leaf],
    ) -> None:
        """`arguments` are as the call left them. `watched` are slots that await gradients."""
        opened = self._close(site)
        if opened and opened.call and self._steps.options.is_narrowed:
            stages = {_output_stage(site, opened.call, leaf) for leaf in outputs}
            is_kept = opened.keeps_tensors and stages <= self._steps.options.stages
            self._left_out.mark_outputs(behind, outputs, is_kept)
        self._steps.add_operations(behind)
        if opened is None:
            return
        self._drew |= drew and not self._steps.backward_passes
        if opened.call is None:
            self._redirect_gradients(site, [leaf for leaf in outputs if leaf.slot in watched])
            return
        if not opened.keeps_tensors:
            return
        for leaf in outputs:
            is_main = leaf is outputs[0] and not leaf.is_named
            entry = self._add_output(opened, opened.call, leaf, "" if is_main else leaf.slot)
            if entry is None or opened.call.brief:
                continue
            if opened.call.parent is None and len(outputs) > 1:
                self._kept.watch(leaf.value, entry)
            if leaf.slot in watched and opened.call.is_lone_kernel:
                self._of_kernels.setdefault((site, Role.OUTPUT, leaf.slot), []).append(entry)
            elif leaf.slot in watched:
                self._awaiting_gradient.setdefault((site, leaf.slot), []).append(entry)
            # Under reentrant checkpointing, only the recomputed copy can be watched.
            if self._steps.options.activation_grads:
                self._watched[site.type, leaf.slot, entry.checksum] = entry
        self._add_changed_arguments(opened, opened.call, outputs, arguments)

    def add_wrapper(
        self, behind: Sequence[Sent], given: Sequence[Leaf], made: Sequence[Leaf]
    ) -> None:
        """To the last run of a model."""
        steps, call = self._steps, self._last_run
        self._left_out.mark_given(behind, (), given)
        steps.add_operations(behind)
        for role, stage, leaves in (
            (Role.INPUT, Stage.INPUTS, given),
            (Role.OUTPUT, Stage.LOGITS, made),
        ):
            for leaf in leaves:
                if (
                    call
                    and call.step == steps.step.number
                    and (snapshot := steps.snapshot(leaf.value))
                ):
                    self._add(WRAPPER, stage, snapshot, call, role, replace(leaf, slot=WRAPPER))

    def abort(self, site: Site) -> None:
        self._close(site)

    def mark_draw(self) -> None:
        """Mark the next tensor as following a random draw, in code that has no random state."""
        self._drew = True

    def add_settings(self, thread: int, settings: Settings) -> None:
        """To the innermost call, which has only now shown them."""
        if call := self.innermost(thread):
            self._steps.writer.add_settings(call, settings)

    def add_products(self, thread: int, dtype: str) -> None:
        if call := self.innermost(thread):
            self._steps.writer.add_products(call, dtype)

    def finish(self, scopes: Iterable[RunningCode], weights: Sequence[Weight]) -> None:
        self.weights.add_last(weights)
        for entry in self._kept.in_variables(scopes):
            if entry.id not in self._steps.retracted:
                self._steps.writer.mark_kept(entry)
        self._steps.end_step()

    def output_gradient(self, site: Site, gradient: Leaf) -> None:
        self.kernel_gradient(site, Role.OUTPUT, [gradient])
        waiting = self._awaiting_gradient.get((site, gradient.slot))
        # A loop's body runs backwards through its iterations.
        output = waiting.pop() if waiting else None
        if output is None or output.step != self._steps.step.number:
            return
        self._received.add(output.id)
        self.add_gradient(output, gradient.value)

    def kernel_gradient(self, site: Site, role: Role, gradients: Sequence[Leaf]) -> None:
        """Of an input or an output of a lone kernel."""
        waiting = self._of_kernels.get((site, role, gradients[0].slot))
        if waiting and (tensor := waiting.pop()).step == self._steps.step.number:
            self.add_gradient(tensor, gradients[0].value)

    def add_gradient(self, tensor: Entry, gradient: Any, **about: Any) -> None:
        """Of a call's input or output."""
        steps = self._steps
        if steps.wants(Stage.GRADIENTS) and (snapshot := steps.snapshot(gradient)):
            about |= {key: getattr(tensor, key) for key in ("root", "path", "slot", "occurrence")}
            role = Role.INPUT_GRADIENT if tensor.role is Role.INPUT else Role.OUTPUT_GRADIENT
            about |= {"role": role, "call": tensor.call, "origin": tensor.id}
            steps.add(tensor.name, Stage.GRADIENTS, snapshot, **about)

    def settle_gradients(self) -> None:
        """After a backward pass, note the outputs whose gradients never came."""
        waiting = (entry for entries in self._awaiting_gradient.values() for entry in entries)
        missing = {
            entry.name: None
            for entry in waiting
            if entry.id not in self._received and entry.step == self._steps.step.number
        }
        if missing:
            self._steps.note(
                f"no gradient was captured for {listed(missing)}: the loss does not depend on "
                "them, or they are views that were then changed in place"
            )
        self._awaiting_gradient.clear()
        self._watched.clear()
        self._received.clear()

    def _close(self, site: Site) -> _OpenCall | None:
        """A compiler may move a call's beginning or its end out of a loop, without the other."""
        stack = self._stacks[site.thread]
        for depth in reversed(range(len(stack))):
            if (opened := stack[depth]).site is site:
                del stack[depth:]
                return opened
        self._steps.note(f"some calls of {site.path or site.type} in a loop were not captured")
        return None

    def _redirect_gradients(self, site: Site, recomputed: Iterable[Leaf]) -> None:
        """Under checkpointing a gradient may arrive at the recomputed copy of an output."""
        for leaf in recomputed if self._watched else ():
            snapshot = self._steps.snapshot(leaf.value)
            original = snapshot and self._watched.get((site.type, leaf.slot, snapshot.checksum))
            if original:
                self._awaiting_gradient.setdefault((site, leaf.slot), [original])

    def _add_inputs(self, opened: _OpenCall, call: Call, inputs: Sequence[Leaf]) -> None:
        steps = self._steps
        if call.parent is not None and not steps.wants(Stage.ACTIVATIONS):
            return
        for position, leaf in enumerate(inputs):
            if (call.brief and leaf.cached) or (snapshot := steps.snapshot(leaf.value)) is None:
                continue
            opened.input_checksums[leaf.slot] = snapshot.checksum
            stage = Stage.ACTIVATIONS
            if call.parent is None and not (
                leaf.cached or snapshot.checksum in steps.step.producers
            ):
                stage = Stage.INPUTS
                steps.step.given.add(snapshot.checksum)
            name = f"{call.path}:{dotted('input', leaf.slot if position else '')}"
            entry = self._add(
                name if call.path else leaf.slot, stage, snapshot, call, Role.INPUT, leaf
            )
            if entry and call.is_lone_kernel and not call.brief:
                self._of_kernels.setdefault((opened.site, Role.INPUT, leaf.slot), []).append(entry)

    def _add_output(self, opened: _OpenCall, call: Call, leaf: Leaf, label: str) -> Entry | None:
        stage = _output_stage(opened.site, call, leaf)
        # A root's results are hashed even when unwanted, to tell later roots' inputs from them.
        if not (self._steps.wants(stage) or call.parent is None) or (call.brief and leaf.cached):
            return None
        if (snapshot := self._steps.snapshot(leaf.value)) is None:
            return None
        name = dotted("output", label)
        if call.path:
            name = f"{call.path}:{name}"
        elif leaf.slot[:1].isalpha():
            name = leaf.slot
        entry = self._add(name, stage, snapshot, call, Role.OUTPUT, leaf)
        if snapshot.checksum not in self._steps.step.given:
            if entry and call.parent is None and not leaf.cached:
                alike = self._steps.step.outputs.setdefault(snapshot.tensor.bits.shape, {})
                alike[snapshot.checksum] = entry.made_by
            self._steps.step.producers[snapshot.checksum] = entry.id if entry else None
        return entry

    def _add_changed_arguments(
        self, opened: _OpenCall, call: Call, outputs: Sequence[Leaf], arguments: Sequence[Leaf]
    ) -> None:
        # A kernel's buffer must be known for one even if it is returned too: it may have held junk.
        returned = set() if call.is_kernel else {id(leaf.value) for leaf in outputs}
        for leaf in arguments if call.parent is None or opened.input_checksums else ():
            is_left_out = id(leaf.value) in returned or (call.brief and leaf.cached)
            snapshot = None if is_left_out else self._steps.snapshot(leaf.value)
            if snapshot and snapshot.checksum != opened.input_checksums.get(leaf.slot):
                changed = Leaf(CHANGED + leaf.slot, leaf.value, leaf.cached)
                self._add_output(opened, call, changed, changed.slot)

    def _add(
        self, name: str, stage: Stage, snapshot: Snapshot, call: Call, role: Role, leaf: Leaf
    ) -> Entry | None:
        if not self._steps.wants(stage, briefly=True):
            return None
        given = self._steps.step.given
        if stage is Stage.ACTIVATIONS and self._left_out.shows_input(snapshot, role, given):
            return None
        about: dict[str, Any] = {"root": call.root, "path": call.path, "call": call.id}
        about |= {"role": role, "slot": leaf.slot, "occurrence": call.occurrence}
        about |= {"cached": leaf.cached, "optional": leaf.is_plain}
        if role is Role.OUTPUT and call.parent is None and leaf.slot in self.floors:
            about["floor"] = self.floors[leaf.slot]
        origin = self._steps.step.producers.get(snapshot.checksum)
        if call.brief and (fingerprint := snapshot.brief()):
            about["fingerprint_of"], snapshot = snapshot.tensor.bits.shape, fingerprint
        drew, self._drew = self._drew, False
        return self._steps.add(
            name, stage, snapshot, leaf.node, origin=origin, after_draw=drew, **about
        )


def _path_under(parent: Call | None, site: Site) -> str:
    """Code that was compiled for one layer is run again for the layers like it."""
    if parent is None or not site.path.startswith(f"{site.caller}."):
        return site.path
    return dotted(parent.path, site.path.removeprefix(f"{site.caller}."))


def _output_stage(site: Site, call: Call, leaf: Leaf) -> Stage:
    if site.is_loss or (call.parent is None and leaf.slot == "loss"):
        return Stage.LOSS
    return Stage.LOGITS if call.parent is None and not leaf.cached else Stage.ACTIVATIONS

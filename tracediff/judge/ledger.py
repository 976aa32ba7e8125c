"""Accounts for every value of the reference. One that nothing vouches for is open."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property

from tracediff.align.model import Alignment, Unpaired, weight_key
from tracediff.align.side import Side, belongs_to_weight, module_key
from tracediff.grouping import grouped
from tracediff.judge.model import Gap, Ruling, State, Status, Verdict
from tracediff.text import listed
from tracediff.trace.model import UNSEEN_UPDATE, Call, Entry, Role
from tracediff.trace.stages import Stage

_STATES = {
    Status.PASS: State.AGREES,
    Status.EXCUSED: State.AGREES,
    Status.FAIL: State.DIFFERS,
    Status.INHERITED: State.FOLLOWS,
    Status.INCONCLUSIVE: State.OPEN,
}
_PAIR_IT = "Pair it in the config, or leave it out with --tol 'all:NAME:ignore'"


class Ledger:
    def __init__(
        self,
        alignment: Alignment,
        reference: Side,
        rulings: Sequence[Ruling],
        unpaired: Sequence[Unpaired],
        set_aside: Collection[Entry],
    ) -> None:
        """`set_aside` are the reference's values that the user, or a sketch, left out."""
        self._alignment, self._side, self._rulings = alignment, reference, rulings
        seen = [*(ruling.entry for ruling in rulings), *set_aside]
        lone = [item.entry for item in unpaired if item.side == "reference"]
        asked = {entry.checksum for entry in lone}
        self._seen_bits = {(e.step, e.checksum) for e in seen if e.checksum in asked}
        self._seen_runs = {
            reference.trace.root_of(e.call) for e in seen if _is_result(e, reference)
        }
        self._seen_modules = {module_key(call) for call in self._seen_runs}
        self._last_seen = {e.stage: e.step for e in sorted(seen, key=lambda entry: entry.step)}
        self._seen_stages = {(entry.step, entry.stage) for entry in seen}
        self._parted = {parting.step for parting in alignment.partings}
        self._has_weights = cache(self._find_weights)
        self._before = {
            (e.step, weight_key(e)): e.checksum
            for e in reference.trace
            if e.stage is Stage.PARAMETERS
        }
        self._lone_results = [entry for entry in lone if entry.role is Role.RESULT]
        self._lone = {entry: self._account(entry) for entry in lone}

    def states(self) -> Mapping[Entry, State]:
        """A tensor that is compared in parts takes the state of its worst one."""
        states = {entry: state for entry, (state, _) in self._lone.items()}
        order = list(State)
        for ruling in self._rulings:
            state = State.OPEN if _is_blind(ruling) else _STATES[ruling.status]
            states[ruling.entry] = min(state, states.get(ruling.entry, state), key=order.index)
        return states

    def open_values(self) -> Iterator[Gap]:
        lone = ((entry, why) for entry, (state, why) in self._lone.items() if state is State.OPEN)
        for why, found in grouped(lone, lambda item: item[1]).items():
            first, names = found[0][0], listed(dict.fromkeys(_name(entry) for entry, _ in found))
            yield Gap(f"{names} (step {first.step}) {why}", Verdict.INCONCLUSIVE, first)
        # A later step would have shown what the update did.
        if UNSEEN_UPDATE in self._side.trace.notes and not any(self._last_seen.values()):
            yield Gap(f"no update was compared: {UNSEEN_UPDATE}", Verdict.INCONCLUSIVE)
        if blind := next(filter(_is_blind, self._rulings), None):
            what = f"{blind.entry.label} (step {blind.entry.step}) cannot be judged: {blind.blind}"
            yield Gap(what, Verdict.INCONCLUSIVE, blind.entry)

    def _account(self, entry: Entry) -> tuple[State, str]:
        """The state of a value that has no partner and, if it is open, why."""
        if entry.absent or entry.cached or entry.role in (Role.NAMED, Role.STRESS, Role.RESULT):
            return State.UNUSED, ""  # What is named by hand is required elsewhere, or let off.
        if (entry.step, entry.checksum) in self._seen_bits:
            return State.COVERED, ""
        if belongs_to_weight(entry):
            return self._of_weight(entry)
        if entry.role is Role.LOSS:
            stages = {(entry.step, Stage.GRADIENTS), (entry.step, Stage.LOGITS)}
            is_covered = stages & self._seen_stages or not self._alignment.keeps_briefs
            return _covered_if(
                is_covered, f"was not compared, nor was anything else of its step. {_PAIR_IT}"
            )
        if entry.call is None or entry.role is not Role.OUTPUT:
            return State.COVERED, ""
        return self._of_output(entry, self._side.trace.calls[entry.call])

    def _of_output(self, entry: Entry, call: Call) -> tuple[State, str]:
        if call.parent is not None or call.step in self._parted:
            return State.COVERED, ""  # The run that it is part of answers for it.
        if call in self._seen_runs or entry.optional:
            # A loss that the model returns is the one that is then differentiated.
            is_loss = entry.stage is Stage.LOSS
            is_kept = entry.kept and not (is_loss and entry.step == self._last_seen.get(Stage.LOSS))
            is_used = is_kept or (not is_loss and entry.made_by in self._read)
            why = f"is a result that the reference uses, and the candidate lacks. {_PAIR_IT}"
            return (State.OPEN, why) if is_used else (State.UNUSED, "")
        if not self._has_weights(call):
            return State.UNUSED, ""  # Such as a softmax, which the other side has as a function.
        if call in self._side.trained_runs and (call.step, Stage.LOSS) in self._seen_stages:
            return State.COVERED, ""
        if self._side.is_evaluation(call) and call.root in {root for root, _ in self._seen_modules}:
            return State.UNUSED, ""
        if call in self._alignment.spare_runs and module_key(call) in self._seen_modules:
            return State.UNUSED, ""
        runs = [run for run in self._side.roots(call.step) if module_key(run) == module_key(call)]
        has_partner = any(call is ours for ours, _, _ in self._alignment.calls)
        if call is runs[-1] and self._seen_runs.intersection(runs) and not has_partner:
            return State.UNUSED, ""  # Some decoding loops work one token ahead.
        is_fed_on = call.path and any(
            other.root == call.root and other.step == call.step and other.id > call.id
            for other in self._seen_runs
        )
        return _covered_if(
            is_fed_on, f"comes from a run that the candidate has no match for. {_PAIR_IT}"
        )

    def _of_weight(self, entry: Entry) -> tuple[State, str]:
        """A weight shows in what is computed from it, but an update only in a later step."""
        key = entry.step, weight_key(entry)
        has_moved = entry.stage is Stage.UPDATES and entry.checksum != self._before.get(key)
        if not has_moved or entry.role is not Role.PARAMETER or entry.optional:
            return State.COVERED, ""
        # Where the candidate applies its updates out of sight, the first must speak for the rest.
        step = 0 if UNSEEN_UPDATE in self._alignment.candidate.notes else entry.step
        is_used_later = max(self._last_seen.values(), default=0) > step
        return _covered_if(
            is_used_later, f"is updated, and that update was not compared. {_PAIR_IT}"
        )

    @cached_property
    def _read(self) -> set[int]:
        """The operations behind the results that nothing was compared with."""
        graph, outputs = self._side.graph, self._side.outputs_by_maker
        makers = filter(None, map(graph.maker, self._lone_results))
        return {operation.id for maker in makers for operation in graph.behind(maker, outputs)}

    def _find_weights(self, call: Call) -> bool:
        owners = (
            key for key, weight in self._side.weights.items() if weight.role is Role.PARAMETER
        )
        prefix = f"{call.path}." * bool(call.path)
        return any(root == call.root and name.startswith(prefix) for root, name in owners)


def _covered_if(condition: object, why: str) -> tuple[State, str]:
    return (State.COVERED, "") if condition else (State.OPEN, why)


def _is_result(entry: Entry, side: Side) -> bool:
    return (
        entry.role is Role.OUTPUT
        and not entry.cached
        and entry.call is not None
        and side.trace.calls[entry.call].parent is None
    )


def _is_blind(ruling: Ruling) -> bool:
    return bool(ruling.blind) and ruling.status is Status.PASS


def _name(entry: Entry) -> str:
    return entry.name if entry.path or not entry.root else f"{entry.root}'s {entry.name}"

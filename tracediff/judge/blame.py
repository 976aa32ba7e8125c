"""Finds the code to blame: the innermost call whose inputs agree and whose results do not."""

from tracediff.align.side import belongs_to_weight
from tracediff.judge.flow import Flow
from tracediff.judge.history import History
from tracediff.judge.model import Fault, Ruling
from tracediff.trace.model import Call, Entry, Role
from tracediff.trace.stages import Stage


class Blame:
    def __init__(self, history: History, flow: Flow) -> None:
        self._history = history
        self._flow = flow
        self._partners = {
            (ours.id, theirs.id): (ours, theirs) for ours, theirs, _ in history.alignment.calls
        }

    def fault(self, ruling: Ruling) -> Fault:
        """To be called as soon as the ruling is made, while its call is still the current one."""
        ours, theirs = ruling.pair.entries
        if belongs_to_weight(ours):
            return Fault(ruling, ours.path, theirs.path, agreeing=self._causes(ruling))
        is_made_by_a_call = ours.role in (Role.INPUT, Role.OUTPUT, Role.OUTPUT_GRADIENT)
        calls = self._calls(ours, theirs) if is_made_by_a_call else None
        if calls is None or (ours.stage is Stage.LOSS and not calls[0].path):
            return Fault(ruling, ours.name, theirs.name)
        scope = self._flow.scope_of(ruling.pair)
        running = self._history.alignment.candidate.calls.get(theirs.call or 0)
        return Fault(
            ruling,
            calls[0].path or calls[0].root,
            calls[1].path or calls[1].root,
            calls=calls,
            agreeing=[r for r in scope.rulings if r.status.agrees and r.entry.id < ours.id],
            source=running.source if running else "",
        )

    def _calls(self, ours: Entry, theirs: Entry) -> tuple[Call, Call] | None:
        """An input, or the gradient of an output, is the work of the caller's own code."""
        alignment = self._history.alignment
        skip = 0 if ours.role is Role.OUTPUT else 1
        candidates = list(alignment.candidate.lineage(theirs.call))[skip:]
        for reference in list(alignment.reference.lineage(ours.call))[skip:]:
            for candidate in candidates:
                if calls := self._partners.get((reference.id, candidate.id)):
                    return calls
        return None

    def _causes(self, ruling: Ruling) -> list[Ruling]:
        earlier = self._history.of_weight(ruling.pair, *Stage)
        step = ruling.entry.step - (ruling.entry.stage is Stage.PARAMETERS)
        return [r for r in earlier if r.status.agrees and r.entry.step == step]

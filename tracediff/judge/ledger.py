"""Draws up the ledger. Every value of the reference starts open, and only evidence closes it.

A value's evidence is its ruling, its place among the values that were compared, or the user's
leaving it out. What is wrong with no one value, such as a step that the candidate lacks, is a gap.
"""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property

from tracediff.align.model import Alignment, weight_key
from tracediff.align.side import belongs_to_weight, module_key
from tracediff.grouping import grouped
from tracediff.judge.gaps import (
    Evidence,
    broken_sanity_rules,
    inconclusive,
    isolated_but_unjudged,
    missing,
    moment_of,
    unprovable,
)
from tracediff.judge.model import (
    Gap,
    Ledger,
    Problem,
    Standing,
    Status,
)
from tracediff.trace.model import Call, Entry, Role, Trace
from tracediff.trace.stages import Stage

_BY_STATUS = {
    Status.PASS: Standing.AGREES,
    Status.EXCUSED: Standing.AGREES,
    Status.FAIL: Standing.DIFFERS,
    Status.INHERITED: Standing.FOLLOWS,
    Status.INCONCLUSIVE: Standing.OPEN,
}
_BADNESS = {standing: -place for place, standing in enumerate(Standing)}


def draw_up(evidence: Evidence) -> Ledger:
    """The ledger of a comparison. A value with several findings stands as its worst one."""
    trace, accounts = evidence.alignment.reference, _LoneValues(evidence)
    lone = {entry: accounts.of(entry) for entry in evidence.lone}
    doubts = [*unprovable(evidence)]
    findings = [
        *((entry, Standing.LEFT_OUT) for entry in evidence.left_out),
        *((pair.reference.entry, Standing.LEFT_OUT) for pair in evidence.unmeasured),
        *((entry, Standing.COVERED) for entry in _summed_losses(evidence.alignment)),
        *(
            (e, found if isinstance(found, Standing) else Standing.OPEN)
            for e, found in lone.items()
        ),
        *(
            (r.entry, Standing.OPEN if r.too_noisy else _BY_STATUS[r.status])
            for r in evidence.rulings
        ),
        *((entry, Standing.OPEN) for gap in doubts for entry in gap.entries),
    ]
    standings = dict.fromkeys(trace, Standing.OPEN)
    closed: dict[Entry, Standing] = {}
    for entry, standing in findings:
        # A part of a tensor, or a tensor with a factor taken out, stands for the recorded one.
        own = entry if entry in standings else trace.by_id.get(entry.id, entry)
        if own not in closed or _BADNESS[standing] > _BADNESS[closed[own]]:
            closed[own] = standing
    # What the candidate lacks explains whatever is open, so only the one is said.
    gaps = missing(evidence) or [*_open_values(evidence, lone, accounts)]
    gaps += [*broken_sanity_rules(evidence), *doubts, *isolated_but_unjudged(evidence)]
    if unaccounted := [entry for entry in standings if entry not in closed]:
        gaps.append(inconclusive(Problem.NO_EVIDENCE, unaccounted))
    return Ledger(standings | closed, gaps)


def _summed_losses(alignment: Alignment) -> Iterator[Entry]:
    return (entry for entry in alignment.reference if entry in alignment.summed_losses)


# Values with no partner


class _LoneValues:
    """Finds the evidence for each value of the reference that has no partner."""

    def __init__(self, evidence: Evidence) -> None:
        self._alignment, self._side = evidence.alignment, evidence.reference
        paired = (pair.reference.entry for pair in self._alignment.pairs)
        seen = [*(ruling.entry for ruling in evidence.rulings), *paired]
        asked = {entry.checksum for entry in evidence.lone}
        trace = self._side.trace
        self._seen_bits = {(e.step, e.checksum) for e in seen if e.checksum in asked}
        self._seen_runs = {trace.root_of(e.call) for e in seen if _is_model_output(e, trace)}
        self._seen_modules = {module_key(call) for call in self._seen_runs}
        self._last_seen = {e.stage: e.step for e in sorted(seen, key=lambda entry: entry.step)}
        self._seen_stages = set(map(moment_of, seen))
        self._parted = {mismatch.step for mismatch in self._alignment.token_mismatches}
        self._has_weights = cache(self._find_weights)
        self._before = {
            (e.step, weight_key(e)): e.checksum for e in trace if e.stage is Stage.PARAMETERS
        }
        self._lone_results = [entry for entry in evidence.lone if entry.role is Role.RESULT]
        self.last_step = max(self._last_seen.values(), default=0)
        """The last step in which anything has a partner."""

    def of(self, entry: Entry) -> Standing | Problem:
        """The standing that closes a value or, if it stays open, why."""
        if entry.absent or entry.cached or entry.role in (Role.NAMED, Role.STRESS, Role.RESULT):
            return Standing.UNUSED  # What is named by hand is required elsewhere, or let off.
        if entry.role is Role.INPUT_GRADIENT:
            is_due = (
                not entry.optional and self._side.trace.calls[entry.call or 0] in self._seen_runs
            )
            return Problem.GRADIENT_NOT_COMPARED if is_due else Standing.UNUSED
        if (entry.step, entry.checksum) in self._seen_bits:
            return Standing.COVERED
        if belongs_to_weight(entry):
            return self._of_weight(entry)
        if self._alignment.is_judged_by_ends:
            return Standing.COVERED
        if entry.role is Role.LOSS:
            stages = {(entry.step, Stage.GRADIENTS), (entry.step, Stage.LOGITS)}
            is_covered = stages & self._seen_stages or not self._alignment.keeps_briefs
            return Standing.COVERED if is_covered else Problem.LOSS_NOT_COMPARED
        if entry.call is None or entry.role is not Role.OUTPUT:
            return Standing.COVERED
        return self._of_output(entry, self._side.trace.calls[entry.call])

    def _of_output(self, entry: Entry, call: Call) -> Standing | Problem:
        if call.parent is not None or call.step in self._parted:
            return Standing.COVERED  # The run that it is part of answers for it.
        if call in self._seen_runs or entry.optional:
            # A loss that the model returns is the one that is then differentiated.
            is_loss = entry.stage is Stage.LOSS
            is_kept = entry.kept and not (is_loss and entry.step == self._last_seen.get(Stage.LOSS))
            is_used = is_kept or (not is_loss and entry.made_by in self._read)
            return Problem.USED_RESULT if is_used else Standing.UNUSED
        if not self._has_weights(call):
            return Standing.UNUSED  # Such as a softmax, which the other side has as a function.
        is_trained = call in self._side.trained_runs or not self._alignment.candidate.calls
        if is_trained and (call.step, Stage.LOSS) in self._seen_stages:
            return Standing.COVERED
        if self._side.is_evaluation(call) and call.root in {root for root, _ in self._seen_modules}:
            return Standing.UNUSED
        if call in self._alignment.spare_runs and module_key(call) in self._seen_modules:
            return Standing.UNUSED
        runs = [run for run in self._side.roots(call.step) if module_key(run) == module_key(call)]
        has_partner = any(call is own for own, _, _ in self._alignment.calls)
        if call is runs[-1] and self._seen_runs.intersection(runs) and not has_partner:
            return Standing.UNUSED  # Some decoding loops work one token ahead.
        is_fed_on = call.path and any(
            other.root == call.root and other.step == call.step and other.id > call.id
            for other in self._seen_runs
        )
        return Standing.COVERED if is_fed_on else Problem.UNMATCHED_RUN

    def _of_weight(self, entry: Entry) -> Standing | Problem:
        """A weight shows in what is computed from it, but an update only in a later step."""
        key = entry.step, weight_key(entry)
        has_moved = entry.stage is Stage.UPDATES and entry.checksum != self._before.get(key)
        if not has_moved or entry.role is not Role.PARAMETER or entry.optional:
            return Standing.COVERED
        # Where the candidate applies its updates out of sight, the first must speak for the rest.
        step = 0 if self._alignment.candidate.has_unseen_updates else entry.step
        return Standing.COVERED if self.last_step > step else Problem.UPDATE_NOT_COMPARED

    @cached_property
    def _read(self) -> set[int]:
        """The operations behind the results that nothing was compared with."""
        graph, outputs = self._side.graph, self._side.outputs_by_maker
        made = filter(None, map(graph.maker, self._lone_results))
        makers = (maker for maker in made if maker.id not in outputs)
        return {operation.id for maker in makers for operation in graph.behind(maker, outputs)}

    def _find_weights(self, call: Call) -> bool:
        owners = (key for key, own in self._side.weights.items() if own.role is Role.PARAMETER)
        prefix = f"{call.path}." if call.path else ""
        return any(root == call.root and name.startswith(prefix) for root, name in owners)


def _is_model_output(entry: Entry, trace: Trace) -> bool:
    is_output = entry.role is Role.OUTPUT and not entry.cached
    return is_output and entry.call is not None and trace.calls[entry.call].parent is None


def _open_values(
    evidence: Evidence, lone: Mapping[Entry, Standing | Problem], accounts: _LoneValues
) -> Iterator[Gap]:
    """Why values are open: for want of a partner, or because a pass would prove nothing."""
    for found, entries in grouped(lone, lone.__getitem__).items():
        if isinstance(found, Problem):
            yield inconclusive(found, entries)
    # A later step would have shown what the update did.
    if evidence.alignment.reference.has_unseen_updates and not accounts.last_step:
        yield inconclusive(Problem.UNSEEN_UPDATES)
    for ruling in evidence.rulings:
        if ruling.too_noisy:
            yield inconclusive(ruling.too_noisy, [ruling.entry])
            break

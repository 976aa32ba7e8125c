"""Draws up the ledger. Every value of the reference starts open, and only evidence closes it.

A value's evidence is its ruling, its place among the values that were compared, or the user's
leaving it out. What is wrong with no one value, such as a step that the candidate lacks, is a gap.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from tracediff.align.model import SIDES, Alignment, Pair, PairKind, Unpaired, weight_key
from tracediff.align.side import Side, belongs_to_weight, module_key
from tracediff.config.settings import Config
from tracediff.config.tolerances import tolerance_for
from tracediff.grouping import grouped
from tracediff.judge.checks import broken_sanity_rule, unproven_limit
from tracediff.judge.excuses.ties import is_by_chance
from tracediff.judge.model import (
    Gap,
    Ledger,
    Problem,
    Reason,
    Ruling,
    Standing,
    Status,
    Verdict,
)
from tracediff.trace.model import CHANGED, RAN_IN_CHILD, Call, Descends, Entry, Outlet, Role, Trace
from tracediff.trace.stages import FORWARD, Stage

SANITY_RULES = ("finite", "nonzero")
_MUST_PAIR = (Stage.LOGITS, Stage.GRADIENTS, Stage.UPDATES)
_BY_STATUS = {
    Status.PASS: Standing.AGREES,
    Status.EXCUSED: Standing.AGREES,
    Status.FAIL: Standing.DIFFERS,
    Status.INHERITED: Standing.FOLLOWS,
    Status.INCONCLUSIVE: Standing.OPEN,
}
_UNPROVEN = {Reason.UNSEEN_TIE: Problem.UNSEEN_TIE, Reason.UNSEEN_FORM: Problem.UNSEEN_FORM}
_BADNESS = {standing: -place for place, standing in enumerate(Standing)}


@dataclass(frozen=True, eq=False)
class Evidence:
    """All that a comparison has found, from which its ledger is drawn up."""

    alignment: Alignment
    reference: Side
    config: Config
    stages: Collection[Stage]
    """Those that the user asked for. Empty for all."""
    pairs: Sequence[Pair]
    """Those that were to be judged."""
    rulings: Sequence[Ruling]
    unmeasured: Collection[Pair]
    unpaired: Sequence[Unpaired]
    left_out: Collection[Entry]
    """The values that the user did not ask for, or that a stopped run had yet to settle."""

    @cached_property
    def lone(self) -> list[Entry]:
        """The reference's values that have no partner."""
        return [item.entry for item in self.unpaired if item.side == "reference"]


def draw_up(evidence: Evidence) -> Ledger:
    """The ledger of a comparison. A value with several findings stands as its worst one."""
    trace, accounts = evidence.alignment.reference, _LoneValues(evidence)
    lone = {entry: accounts.of(entry) for entry in evidence.lone}
    doubts = [*_unprovable(evidence)]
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
    gaps = _missing(evidence) or [*_open_values(evidence, lone, accounts)]
    gaps += [*_broken_sanity_rules(evidence), *doubts, *_isolated_but_unjudged(evidence)]
    if unaccounted := [entry for entry in standings if entry not in closed]:
        gaps.append(_doubt(Problem.NO_EVIDENCE, unaccounted))
    return Ledger(standings | closed, gaps)


def _fails(problem: Problem, entries: Iterable[Entry] = (), **facts: object) -> Gap:
    return Gap(problem, Verdict.FAIL, list(entries), facts)


def _doubt(problem: Problem, entries: Iterable[Entry] = (), **facts: object) -> Gap:
    return Gap(problem, Verdict.INCONCLUSIVE, list(entries), facts)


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
        self._seen_stages = set(map(_moment, seen))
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
        if call in self._side.trained_runs and (call.step, Stage.LOSS) in self._seen_stages:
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
            yield _doubt(found, entries)
    # A later step would have shown what the update did.
    if evidence.alignment.reference.has_unseen_updates and not accounts.last_step:
        yield _doubt(Problem.UNSEEN_UPDATES)
    for ruling in evidence.rulings:
        if ruling.too_noisy:
            yield _doubt(ruling.too_noisy, [ruling.entry])
            break


# What the candidate lacks


def _missing(evidence: Evidence) -> list[Gap]:
    """What should have been compared, and was not."""
    alignment, config, pairs = evidence.alignment, evidence.config, evidence.pairs
    if stopped := [*_stopped_early(alignment), *_unread_files(alignment, config)]:
        return stopped  # That explains whatever is missing.
    lost = [entry for entry in evidence.lone if not entry.absent]
    found = [*_missing_stages(evidence, lost), *_shortfalls(alignment), *_extra_steps(alignment)]
    found = found or list(_idle_kernels(alignment, lost))
    with_elements = list(filter(_has_elements, pairs))
    has_output = any(_is_output(pair) or evidence.stages for pair in with_elements)
    if not (has_output or identical_files(alignment)):
        problem = Problem.NO_OUTPUT if with_elements else Problem.NOTHING_COMPARED
        found.append(_fails(problem, lost[:1]))
    reported = {_moment(gap.entry) for gap in found if gap.entry}
    required = [e for e in lost if config.requires(e) and _moment(e) not in reported]
    compared = {pair.reference.entry for pair in pairs} if required else set()
    for entries in grouped(required, lambda entry: entry.stage).values():
        found.append(_fails(Problem.REQUIRED, entries, in_part=compared.intersection(entries)))
    extra = [item.entry for item in evidence.unpaired if item.side == "candidate"]
    if replaced := [entry for entry in extra if entry.fed]:
        found.append(_doubt(Problem.REPLACED_UNPAIRED, replaced))
    if config.strict is not False and (keyed := list(filter(config.keeps_key, extra))):
        found.append(_fails(Problem.EXTRA_VALUES, keyed))
    found += [
        *_unsaved(alignment, lost),
        *_overwritten(alignment, lost, extra),
        *_unrecorded_children(alignment, pairs),
    ]
    return [*found, *_other_tokens(alignment), *_other_orders(pairs), *_unrecorded(evidence)]


def _overwritten(
    alignment: Alignment, lost: Sequence[Entry], extra: Sequence[Entry]
) -> Iterator[Gap]:
    """The inputs that the candidate changes into something that the reference does not return."""
    changed = {(e.call, e.slot): e for e in extra if e.slot.startswith(CHANGED) and not e.cached}
    compared = {pair.candidate.entry.checksum for pair in alignment.pairs} if changed else set()
    unsettled = {entry.call for entry in lost if entry.role is Role.OUTPUT}
    found = []
    for ref, cand in (pair.entries for pair in alignment.pairs if changed):
        entry = changed.get((cand.call, CHANGED + cand.slot)) if cand.role is Role.INPUT else None
        if entry and entry.checksum not in compared and ref.call not in unsettled:
            found.append(entry)
    yield from [_fails(Problem.OVERWRITTEN, found)] if found else ()


def _unsaved(alignment: Alignment, lost: Sequence[Entry]) -> Iterator[Gap]:
    """The keys that the candidate leaves out of a file, if it saves that by the same code."""
    ref, cand = (
        grouped(
            (e for e in trace if e.outlet is Outlet.FILE and e.code and not e.resolution), _file
        )
        for trace in alignment.traces
    )
    for file in ref.keys() & cand.keys():
        wanted, saved = ({entry.slot for entry in side[file]} for side in (ref, cand))
        if saved < wanted and (left := [e for e in lost if e.slot in wanted - saved]):
            yield _fails(Problem.UNSAVED, left)


def _file(entry: Entry) -> object:
    return entry.slot.partition(":")[0], entry.code


def _unrecorded_children(alignment: Alignment, pairs: Sequence[Pair]) -> Iterator[Gap]:
    """A model ran in a child process, and no result was compared that could answer for it."""
    results = (pair for pair in pairs if pair.kind is PairKind.NAMESAKES)
    if not any(pair.reference.entry.descends is Descends.SURELY for pair in results):
        sides = zip(SIDES, alignment.traces, strict=True)
        ran = (side for side, trace in sides if trace.environment.get(RAN_IN_CHILD))
        yield from (_doubt(Problem.CHILD_PROCESS, side=side) for side in ran)


def _stopped_early(alignment: Alignment) -> Iterator[Gap]:
    for side, trace in zip(SIDES, alignment.traces, strict=True):
        if not trace.complete:
            yield _doubt(Problem.INCOMPLETE, side=side, ending=trace.ending)


def identical_files(alignment: Alignment) -> list[str]:
    """The files of two dumps that could not be read, and need not be: their bytes are equal."""
    ref, cand = (
        {(file.name, file.checksum) for file in trace.unread if file.checksum}
        for trace in alignment.traces
    )
    return sorted(name for name, _ in ref & cand)


def _unread_files(alignment: Alignment, config: Config) -> Iterator[Gap]:
    settled = set(identical_files(alignment))
    for file in (*alignment.reference.unread, *alignment.candidate.unread):
        if file.name not in settled and not config.ignores_file(file.name):
            settled.add(file.name)
            yield _doubt(Problem.UNREAD_FILE, file=file.name, reason=file.reason)


def _unrecorded(evidence: Evidence) -> Iterator[Gap]:
    traces = evidence.alignment.traces if evidence.stages else ()
    recorded = {stage for trace in traces for _, stage in _moments(trace)}
    for stage in Stage:
        if stage in evidence.stages and stage not in recorded:
            yield _doubt(Problem.STAGE_NOT_RECORDED, stage=stage)


def unshown_stages(alignment: Alignment) -> list[Stage]:
    """The stages that a server or a wrapped callable hides, and that its outputs answer for."""
    if not any(pair.reference.entry.stage is Stage.LOGITS for pair in alignment.pairs):
        return []
    ref, cand = ({entry.stage for entry in trace} for trace in alignment.traces)
    calls = [call for call in alignment.candidate.calls.values() if not call.is_kernel]
    is_opaque = all(call.parent is None for call in calls)
    could_hide = dict.fromkeys([Stage.PARAMETERS, Stage.ACTIVATIONS], is_opaque)
    could_hide[Stage.INPUTS] = all(call.is_function for call in calls)  # It may take plain lists.
    return [stage for stage in Stage if stage in ref - cand and could_hide.get(stage)]


def _missing_stages(evidence: Evidence, lost: Sequence[Entry]) -> Iterator[Gap]:
    """The steps, and the stages of a step, of which nothing was compared."""
    alignment, reference = evidence.alignment, evidence.reference

    def is_let_off(entry: Entry) -> bool:
        """Whether it is of a run that may be on one side only, as `_LoneValues` decides."""
        if entry.call is None or entry.role is Role.NAMED:
            is_of_input = (
                entry.stage in (Stage.LOSS, Stage.GRADIENTS) and entry.role is not Role.NAMED
            )
            return (
                alignment.is_judged_by_ends and is_of_input and not reference.trace.optimizer_runs
            )
        run = reference.trace.root_of(entry.call)
        is_function = bool(models) and not run.is_kernel and run.root not in models
        is_inner = entry.stage is Stage.ACTIVATIONS and entry.step in in_full
        return (
            reference.is_evaluation(run) or is_function or is_inner or alignment.is_judged_by_ends
        )

    models = {e.root for e in reference.weights.values() if e.role is not Role.BUFFER}
    has_inner = any(entry.stage is Stage.ACTIVATIONS for entry in alignment.candidate)
    in_full = {
        call.step for call in alignment.candidate.calls.values() if has_inner and not call.brief
    }
    paired = {_moment(pair.reference.entry) for pair in evidence.pairs}
    offered, unshown = _moments(alignment.candidate), unshown_stages(alignment)
    missing = [
        entry
        for entry in lost
        if _moment(entry) not in paired
        and not (entry.cached or entry.optional or is_let_off(entry))
        and (entry.stage not in unshown or entry.role is Role.NAMED)
        and not (alignment.candidate.is_partial and belongs_to_weight(entry))
        and not (entry.stage is Stage.UPDATES and alignment.candidate.has_unseen_updates)
        and (_moment(entry) not in offered or entry.stage in _MUST_PAIR)
    ]
    steps = {step for step, _ in offered}
    if absent := [entry for entry in missing if entry.step not in steps]:
        yield _fails(Problem.NO_STEP, absent)
    for entries in grouped((e for e in missing if e.step in steps), lambda e: e.stage).values():
        is_offered = _moment(entries[0]) in offered
        yield _fails(Problem.NO_MATCHING_STAGE if is_offered else Problem.NO_STAGE, entries)


def _extra_steps(alignment: Alignment) -> Iterator[Gap]:
    """The candidate's steps beyond the reference's last. One more update leaves other weights."""
    ref, cand = ([e for e in trace if e.role is Role.LOSS] for trace in alignment.traces)
    trains = alignment.reference.optimizer_runs or (ref and ref[-1].step)
    if trains and ref and (extra := [entry for entry in cand if entry.step > ref[-1].step]):
        yield _fails(Problem.EXTRA_STEPS, extra)


def _shortfalls(alignment: Alignment) -> Iterator[Gap]:
    for shortfall in alignment.shortfalls:
        outputs = alignment.reference.tensors_of(shortfall.call, Role.OUTPUT)
        yield _fails(Problem.SHORTFALL, outputs, lacking=shortfall.lacking)


def _idle_kernels(alignment: Alignment, lost: Sequence[Entry]) -> Iterator[Gap]:
    """The lone kernels that give no result, or leave a buffer that the reference's fills."""
    missing = set(lost)
    for ref, cand, _ in alignment.calls:
        if not (ref.is_kernel and ref.parent is None):
            continue
        results = alignment.reference.tensors_of(ref, Role.OUTPUT)
        compared = {result.checksum for result in results if result not in missing}
        given = {CHANGED + e.slot for e in alignment.candidate.tensors_of(cand, Role.INPUT)}
        unwritten = [
            result
            for result in results
            if result.checksum not in compared and (not compared or result.slot in given)
        ]
        if unwritten:
            yield _fails(Problem.IDLE_KERNEL, unwritten, kernel=cand.path, case=ref.case_text)


def _other_tokens(alignment: Alignment) -> Iterator[Gap]:
    if any(pair.kind is PairKind.CHOSEN_TOKENS for pair in alignment.pairs):
        return  # They were judged.
    if mismatch := next((x for x in alignment.token_mismatches if not is_by_chance(x)), None):
        yield _doubt(Problem.OTHER_TOKENS, mismatch=mismatch)


def _other_orders(pairs: Sequence[Pair]) -> Iterator[Gap]:
    """Results in another order. No trace tells whether their rows were meant to be put back."""
    moved = (pair.reference.entry for pair in pairs if pair.kind is PairKind.OTHER_ROW_ORDER)
    return (_doubt(Problem.OTHER_ROW_ORDER, [entry]) for entry in dict.fromkeys(moved))


def _isolated_but_unjudged(evidence: Evidence) -> Iterator[Gap]:
    """A replay that replaced each module's output, judged without the activations."""
    stages = evidence.stages
    if Stage.ACTIVATIONS in stages or {Stage.LOGITS, Stage.LOSS}.isdisjoint(stages):
        return
    if any(e.fed and e.stage is Stage.ACTIVATIONS for e in evidence.alignment.candidate):
        yield _doubt(Problem.ISOLATED)


def _broken_sanity_rules(evidence: Evidence) -> Iterator[Gap]:
    """For the candidate's tensors that have no partner, and for the rules that met no tensor."""
    rules, candidate = evidence.config.tolerances, evidence.alignment.candidate
    lone = (item.entry for item in evidence.unpaired if item.side == "candidate")
    checks = ((entry, broken_sanity_rule(entry, tolerance_for(rules, entry))) for entry in lone)
    broken = {entry: check for entry, check in checks if check}
    for entries in grouped(broken, lambda entry: (entry.stage, broken[entry].quantity)).values():
        yield Gap(Problem.BROKEN_SANITY_RULE, Verdict.FAIL, entries, broken_rule=broken[entries[0]])
    for rule in rules:
        asked = [name for name in SANITY_RULES if rule.values.get(name)]
        if asked and not any(rule.covers(entry) and not entry.absent for entry in candidate):
            yield _fails(Problem.UNMET_SANITY_RULE, rule=rule, asked=asked)


# What a summary is too little for


def _unprovable(evidence: Evidence) -> Iterator[Gap]:
    """The values that were not seen to differ, but that only full tensors could vouch for."""
    for entries in grouped(_needed_in_full(evidence), lambda entry: entry.stage).values():
        yield _doubt(Problem.NEEDS_ELEMENTS, entries)
    rulings = evidence.rulings
    for reason, problem in _UNPROVEN.items():
        if claimed := [ruling.entry for ruling in rulings if ruling.is_excused_as(reason)]:
            yield _doubt(problem, claimed)
    limits = {r: key for r in rulings if r.status.agrees and (key := unproven_limit(r))}
    for (_, key), alike in grouped(limits, lambda r: (r.entry.stage, limits[r])).items():
        yield _doubt(Problem.UNPROVEN_TOLERANCE, (ruling.entry for ruling in alike), key=key)


def _needed_in_full(evidence: Evidence) -> list[Entry]:
    """The unmeasured values for which nothing that was judged can answer."""
    if not evidence.unmeasured:
        return []
    config, judged = evidence.config, {_moment(ruling.entry) for ruling in evidence.rulings}
    has_output = any(_is_output(ruling.pair) for ruling in evidence.rulings)
    last_run = max((step for step, stage in judged if stage in FORWARD), default=0)
    entries = [pair.reference.entry for pair in evidence.unmeasured]
    first_steps = {weight_key(entry): entry.step for entry in reversed(entries)}
    return [
        entry
        for pair, entry in zip(evidence.unmeasured, entries, strict=True)
        if (_is_output(pair) and not has_output)
        or config.requires(entry)
        # What training does to a weight shows only in a later run of the model.
        or (
            entry.stage in (Stage.GRADIENTS, Stage.UPDATES)
            and first_steps[weight_key(entry)] >= last_run
        )
        or (entry.stage in _MUST_PAIR and _moment(entry) not in judged)
        or tolerance_for(config.tolerances, *pair.entries).is_explicit
    ]


def _has_elements(pair: Pair) -> bool:
    is_kept = pair.keep is None or bool(pair.keep.any())
    return bool(pair.reference.size) and not pair.reference.entry.absent and is_kept


def _is_output(pair: Pair) -> bool:
    entry = pair.reference.entry
    if Role.NAMED in (entry.role, pair.candidate.entry.role):
        return True
    return entry.role is not Role.INPUT and entry.stage is not Stage.PARAMETERS


def _moment(entry: Entry) -> tuple[int, Stage]:
    return entry.step, entry.stage


def _moments(trace: Trace) -> set[tuple[int, Stage]]:
    """The steps and stages that a trace has. An optimizer with no state still counts as run."""
    return {*map(_moment, trace), *((run.step, Stage.OPTIMIZER) for run in trace.optimizer_runs)}

"""Finds a comparison's gaps: what is wrong with no one pair, such as a missing step."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tracediff.align.model import SIDES, Alignment, Pair, PairKind, Unpaired, weight_key
from tracediff.align.side import Side, belongs_to_weight, module_key, owner_of
from tracediff.config.settings import Config
from tracediff.config.tolerances import tolerance_for
from tracediff.grouping import grouped
from tracediff.judge.checks import broken_sanity_rule, unproven_limit
from tracediff.judge.excuses.ties import is_by_chance
from tracediff.judge.model import (
    Gap,
    Problem,
    Reason,
    Ruling,
    Verdict,
)
from tracediff.trace.model import CHANGED, RAN_IN_CHILD, Call, Descends, Entry, Outlet, Role, Trace
from tracediff.trace.operations import Graph
from tracediff.trace.stages import FORWARD, Stage

SANITY_RULES = ("finite", "nonzero")
_MUST_PAIR = (Stage.LOGITS, Stage.GRADIENTS, Stage.UPDATES)
_UNPROVEN = {Reason.UNSEEN_TIE: Problem.UNSEEN_TIE, Reason.UNSEEN_FORM: Problem.UNSEEN_FORM}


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


def _fails(problem: Problem, entries: Iterable[Entry] = (), **facts: object) -> Gap:
    return Gap(problem, Verdict.FAIL, list(entries), facts)


def inconclusive(problem: Problem, entries: Iterable[Entry] = (), **facts: object) -> Gap:
    return Gap(problem, Verdict.INCONCLUSIVE, list(entries), facts)


# What the candidate lacks


def missing(evidence: Evidence) -> list[Gap]:
    """What should have been compared, and was not."""
    alignment, config, pairs = evidence.alignment, evidence.config, evidence.pairs
    if stopped := [*_stopped_early(alignment), *_unread_files(alignment, config)]:
        return stopped  # That explains whatever is missing.
    lost = [entry for entry in evidence.lone if not entry.absent]
    found = [*_missing_stages(evidence, lost), *_shortfalls(alignment), *_extra_steps(alignment)]
    found = found or [*_idle_kernels(alignment, lost), *_unreached_outputs(evidence, lost)]
    with_elements = list(filter(_has_elements, pairs))
    has_output = any(_is_output(pair) or evidence.stages for pair in with_elements)
    if not (has_output or identical_files(alignment)):
        problem = Problem.NO_OUTPUT if with_elements else Problem.NOTHING_COMPARED
        found.append(_fails(problem, lost[:1]))
    reported = {moment_of(gap.entry) for gap in found if gap.entry}
    required = [e for e in lost if config.requires(e) and moment_of(e) not in reported]
    compared = {pair.reference.entry for pair in pairs} if required else set()
    for entries in grouped(required, lambda entry: entry.stage).values():
        found.append(_fails(Problem.REQUIRED, entries, in_part=compared.intersection(entries)))
    extra = [item.entry for item in evidence.unpaired if item.side == "candidate"]
    if replaced := [entry for entry in extra if entry.fed]:
        found.append(inconclusive(Problem.REPLACED_UNPAIRED, replaced))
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
    """A gap for each side whose model ran, unrecorded, in a child process.

    There is none if a named result that surely comes from a model was compared instead.
    """
    results = (pair for pair in pairs if pair.kind is PairKind.NAMESAKES)
    if not any(pair.reference.entry.descends is Descends.SURELY for pair in results):
        sides = zip(SIDES, alignment.traces, strict=True)
        ran = (side for side, trace in sides if trace.environment.get(RAN_IN_CHILD))
        yield from (inconclusive(Problem.CHILD_PROCESS, side=side) for side in ran)


def _stopped_early(alignment: Alignment) -> Iterator[Gap]:
    for side, trace in zip(SIDES, alignment.traces, strict=True):
        if not trace.complete:
            yield inconclusive(Problem.INCOMPLETE, side=side, ending=trace.ending)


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
            yield inconclusive(Problem.UNREAD_FILE, file=file.name, reason=file.reason)


def _unrecorded(evidence: Evidence) -> Iterator[Gap]:
    traces = evidence.alignment.traces if evidence.stages else ()
    recorded = {stage for trace in traces for _, stage in _moments(trace)}
    for stage in Stage:
        if stage in evidence.stages and stage not in recorded:
            yield inconclusive(Problem.STAGE_NOT_RECORDED, stage=stage)


def unshown_stages(alignment: Alignment) -> list[Stage]:
    """The stages that a server, a wrapped callable or a bare loss function hides.

    Its outputs answer for them, or its loss and gradients.
    """
    paired = {pair.reference.entry.stage for pair in alignment.pairs}
    ref, cand = ({entry.stage for entry in trace} for trace in alignment.traces)
    if not alignment.candidate.calls and {Stage.LOSS, Stage.GRADIENTS} <= paired:
        return [stage for stage in Stage if stage in ref - cand and stage in FORWARD]
    if Stage.LOGITS not in paired:
        return []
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
    paired = {moment_of(pair.reference.entry) for pair in evidence.pairs}
    offered, unshown = _moments(alignment.candidate), unshown_stages(alignment)
    lacking = [
        entry
        for entry in lost
        if moment_of(entry) not in paired
        and not (entry.cached or entry.optional or is_let_off(entry))
        and (entry.stage not in unshown or entry.role is Role.NAMED)
        and not (alignment.candidate.is_partial and belongs_to_weight(entry))
        and not (entry.stage is Stage.UPDATES and alignment.candidate.has_unseen_updates)
        and (moment_of(entry) not in offered or entry.stage in _MUST_PAIR)
    ]
    steps = {step for step, _ in offered}
    if absent := [entry for entry in lacking if entry.step not in steps]:
        yield _fails(Problem.NO_STEP, absent)
    for entries in grouped((e for e in lacking if e.step in steps), lambda e: e.stage).values():
        is_offered = moment_of(entries[0]) in offered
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


def first_unported(alignment: Alignment, reference: Side) -> Iterator[Call]:
    """The first call with weights after the last that has a partner, and then its idle callers."""
    calls, paired = list(reference.trace.calls.values()), {own for own, _, _ in alignment.calls}
    firsts = {module_key(call): call for call in reversed(calls) if call.parent is not None}
    owners = [call for key, call in firsts.items() if key in reference.owned]
    graph = Graph(alignment.candidate)  # A module that was ported inline has no call to pair.
    used = (x for x in alignment.weights if graph.first_use(x.candidate.entry) is not None)
    inline = {owner_of(pair.reference.entry) for pair in used}
    ported = (call for call in owners if call in paired or module_key(call) in inline)
    last = max((call.id for call in ported), default=None)
    later = [call.id for call in owners if last is not None and call.id > last]
    for call in reference.trace.lineage(min(later, default=None)):
        if last is not None and call.id > last:
            yield call


def _unreached_outputs(evidence: Evidence, lost: Sequence[Entry]) -> Iterator[Gap]:
    """A model's main output, if the candidate has only the modules that give a lesser one."""
    alignment, reference = evidence.alignment, evidence.reference
    lone = [entry for entry in lost if entry.stage is Stage.LOGITS]
    first = next(first_unported(alignment, reference), None) if lone else None
    if first is None:
        return
    run = reference.trace.root_of(first.id)
    main = reference.main_tensor(run, Role.OUTPUT)
    is_paired = any(run is own for own, _, _ in alignment.calls)
    if is_paired and main and main in lone:
        compared = {pair.reference.entry.checksum for pair in alignment.pairs}
        yield from [_fails(Problem.NO_MAIN_OUTPUT, [main])] if main.checksum not in compared else ()


def _idle_kernels(alignment: Alignment, lost: Sequence[Entry]) -> Iterator[Gap]:
    """The lone kernels that give no result, or leave a buffer that the reference's fills."""
    lacking = set(lost)
    for ref, cand, _ in alignment.calls:
        if not (ref.is_kernel and ref.parent is None):
            continue
        results = alignment.reference.tensors_of(ref, Role.OUTPUT)
        compared = {result.checksum for result in results if result not in lacking}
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
        yield inconclusive(Problem.OTHER_TOKENS, mismatch=mismatch)


def _other_orders(pairs: Sequence[Pair]) -> Iterator[Gap]:
    """Results in another order. No trace tells whether their rows were meant to be put back."""
    moved = (pair.reference.entry for pair in pairs if pair.kind is PairKind.OTHER_ROW_ORDER)
    return (inconclusive(Problem.OTHER_ROW_ORDER, [entry]) for entry in dict.fromkeys(moved))


def isolated_but_unjudged(evidence: Evidence) -> Iterator[Gap]:
    """A gap if a replay replaced modules' outputs, but the activations are not being judged.

    The logits and loss then follow from the reference's values, so their agreement proves nothing.
    """
    stages = evidence.stages
    if Stage.ACTIVATIONS in stages or {Stage.LOGITS, Stage.LOSS}.isdisjoint(stages):
        return
    if any(e.fed and e.stage is Stage.ACTIVATIONS for e in evidence.alignment.candidate):
        yield inconclusive(Problem.ISOLATED)


def broken_sanity_rules(evidence: Evidence) -> Iterator[Gap]:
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


def unprovable(evidence: Evidence) -> Iterator[Gap]:
    """The values that were not seen to differ, but that only full tensors could vouch for."""
    for entries in grouped(_needed_in_full(evidence), lambda entry: entry.stage).values():
        yield inconclusive(Problem.NEEDS_ELEMENTS, entries)
    rulings = evidence.rulings
    for reason, problem in _UNPROVEN.items():
        if claimed := [ruling.entry for ruling in rulings if ruling.is_excused_as(reason)]:
            yield inconclusive(problem, claimed)
    limits = {r: key for r in rulings if r.status.agrees and (key := unproven_limit(r))}
    for (_, key), alike in grouped(limits, lambda r: (r.entry.stage, limits[r])).items():
        yield inconclusive(Problem.UNPROVEN_TOLERANCE, (ruling.entry for ruling in alike), key=key)


def _needed_in_full(evidence: Evidence) -> list[Entry]:
    """The unmeasured values for which nothing that was judged can answer."""
    if not evidence.unmeasured:
        return []
    config, judged = evidence.config, {moment_of(ruling.entry) for ruling in evidence.rulings}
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
        or (entry.stage in _MUST_PAIR and moment_of(entry) not in judged)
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


def moment_of(entry: Entry) -> tuple[int, Stage]:
    return entry.step, entry.stage


def _moments(trace: Trace) -> set[tuple[int, Stage]]:
    """The steps and stages that a trace has. An optimizer with no state still counts as run."""
    return {*map(moment_of, trace), *((run.step, Stage.OPTIMIZER) for run in trace.optimizer_runs)}

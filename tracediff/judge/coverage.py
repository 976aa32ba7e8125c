"""No silent pass: finds what should have been compared and was not."""

import shlex
from collections.abc import Collection, Iterator, Sequence

from tracediff.align.model import Alignment, Pair, Unpaired
from tracediff.align.side import Side, belongs_to_weight
from tracediff.align.tensors.results import CHOSEN_TOKENS
from tracediff.align.tensors.row_order import OTHER_ORDER
from tracediff.config.settings import Config
from tracediff.grouping import grouped
from tracediff.judge.model import Gap, Verdict
from tracediff.text import listed
from tracediff.trace.model import CHANGED, UNSEEN_UPDATE, Entry, Role, Trace
from tracediff.trace.stages import Stage

MUST_PAIR = (Stage.LOGITS, Stage.GRADIENTS, Stage.UPDATES)


def gaps(
    alignment: Alignment,
    reference: Side,
    pairs: Sequence[Pair],
    unpaired: Sequence[Unpaired],
    config: Config,
    selected: Collection[Stage],
) -> list[Gap]:
    if stopped := [*_stopped_early(alignment), *_unread_files(alignment, config)]:
        return stopped  # That explains whatever is missing.
    lost = [u.entry for u in unpaired if u.side == "reference" and not u.entry.absent]
    found = [
        *_missing_stages(alignment, reference, pairs, lost),
        *_shortfalls(alignment),
        *_extra_updates(alignment),
    ]
    found = found or list(_idle_kernels(alignment, lost))
    has_output = any(is_output(pair) or selected for pair in _with_elements(pairs))
    if not (has_output or identical_files(alignment)):
        what = "no output" if _with_elements(pairs) else "nothing"
        way_out = "Check the names with `tracediff show`, or pair them in the config"
        found.append(Gap(f"{what} could be compared. {way_out}", entry=next(iter(lost), None)))
    reported = {(gap.entry.step, gap.entry.stage) for gap in found if gap.entry}
    required = [
        entry
        for entry in lost
        if config.requires(entry) and (entry.step, entry.stage) not in reported
    ]
    compared = {pair.reference.entry for pair in pairs} if required else ()
    for entries in grouped(required, lambda entry: entry.stage).values():
        names = listed(dict.fromkeys("part of " * (e in compared) + e.name for e in entries))
        found.append(Gap(f"the candidate lacks {names}", entry=entries[0]))
    if hidden := [item.entry for item in unpaired if item.entry.fed and item.side == "candidate"]:
        names = listed(dict.fromkeys(entry.name for entry in hidden))
        way_out = "Compare with the reference and the config of the replay"
        found.append(
            Gap(
                f"the replay replaced {names}, which now pair with nothing. {way_out}",
                Verdict.INCONCLUSIVE,
            )
        )
    extra = [u.entry for u in unpaired if u.side == "candidate" and config.keeps_key(u.entry)]
    if extra and config.strict is not False:
        names = listed(entry.name for entry in extra)
        found.append(Gap(f"only the candidate has {names}", entry=extra[0]))
    return [*found, *_partings(alignment), *_other_orders(pairs), *_unrecorded(alignment, selected)]


def _stopped_early(alignment: Alignment) -> Iterator[Gap]:
    for side, trace in (("reference", alignment.reference), ("candidate", alignment.candidate)):
        if not trace.complete:
            yield Gap(f"the {side} is incomplete: {trace.ending}", Verdict.INCONCLUSIVE)


def identical_files(alignment: Alignment) -> list[str]:
    """The files that could not be read, and need not be."""
    ours, theirs = (
        {(file.name, file.checksum) for file in trace.unread if file.checksum}
        for trace in (alignment.reference, alignment.candidate)
    )
    return sorted(name for name, _ in ours & theirs)


def _unread_files(alignment: Alignment, config: Config) -> Iterator[Gap]:
    settled = set(identical_files(alignment))
    for file in (*alignment.reference.unread, *alignment.candidate.unread):
        if file.name not in settled and not config.ignores_file(file.name):
            settled.add(file.name)
            way_out = f"Or leave it out: --tol {shlex.quote(f'all:{file.name}:ignore')}"
            yield Gap(
                f"{file.name} was not compared: {file.reason} {way_out}", Verdict.INCONCLUSIVE
            )


def _unrecorded(alignment: Alignment, selected: Collection[Stage]) -> Iterator[Gap]:
    traces = (alignment.reference, alignment.candidate) if selected else ()
    recorded = {stage for trace in traces for _, stage in _moments(trace)}
    for stage in Stage:
        if stage in selected and stage not in recorded:
            yield Gap(f"neither trace has {stage}, which was asked for", Verdict.INCONCLUSIVE)


def unshown_stages(alignment: Alignment) -> list[Stage]:
    """What a server or a wrapped callable keeps to itself. Its outputs answer for that."""
    if not any(pair.reference.entry.stage is Stage.LOGITS for pair in alignment.pairs):
        return []
    ours, theirs = ({e.stage for e in side} for side in (alignment.reference, alignment.candidate))
    calls = [call for call in alignment.candidate.calls.values() if not call.is_kernel]
    is_opaque = all(call.parent is None for call in calls)
    could_hide = dict.fromkeys([Stage.PARAMETERS, Stage.ACTIVATIONS], is_opaque)
    could_hide[Stage.INPUTS] = all(call.is_function for call in calls)  # It may take plain lists.
    return [stage for stage in Stage if stage in ours - theirs and could_hide.get(stage)]


def _missing_stages(
    alignment: Alignment, reference: Side, pairs: Sequence[Pair], lost: Sequence[Entry]
) -> Iterator[Gap]:
    def is_evaluation(entry: Entry) -> bool:
        """The ledger says whether such a run may be on one side only."""
        is_in_run = entry.call is not None and entry.role is not Role.NAMED
        return is_in_run and reference.is_evaluation(reference.trace.root_of(entry.call))

    paired = {_moment(pair.reference.entry) for pair in pairs}
    offered = _moments(alignment.candidate)
    unshown = unshown_stages(alignment)
    missing = [
        entry
        for entry in lost
        if _moment(entry) not in paired
        and not (entry.cached or entry.optional or is_evaluation(entry))
        and (entry.stage not in unshown or entry.role is Role.NAMED)
        and not (alignment.candidate.is_partial and belongs_to_weight(entry))
        and not (entry.stage is Stage.UPDATES and UNSEEN_UPDATE in alignment.candidate.notes)
        and (_moment(entry) not in offered or entry.stage in MUST_PAIR)
    ]
    steps = {step for step, _ in offered}
    if absent := [entry for entry in missing if entry.step not in steps]:
        numbers = listed(dict.fromkeys(entry.step for entry in absent))
        yield Gap(f"the candidate has no step {numbers}", entry=absent[0])
    for stage, entries in grouped(
        (e for e in missing if e.step in steps), lambda e: e.stage
    ).items():
        numbers = listed(dict.fromkeys(entry.step for entry in entries))
        how = "no matching" if _moment(entries[0]) in offered else "no"
        yield Gap(f"the candidate has {how} {stage} at step {numbers}", entry=entries[0])


def _extra_updates(alignment: Alignment) -> Iterator[Gap]:
    """A run more changes nothing, but an update more leaves other weights."""
    ours, theirs = (
        [entry for entry in trace if entry.role is Role.LOSS]
        for trace in (alignment.reference, alignment.candidate)
    )
    trains = alignment.reference.optimizer_runs or (ours and ours[-1].step)
    if trains and ours and (extra := [entry for entry in theirs if entry.step > ours[-1].step]):
        steps = listed(dict.fromkeys(entry.step for entry in extra))
        yield Gap(f"the candidate trains on, in step {steps}", entry=extra[0])


def _shortfalls(alignment: Alignment) -> Iterator[Gap]:
    for shortfall in alignment.shortfalls:
        results = alignment.reference.tensors_of(shortfall.call, Role.OUTPUT)
        yield Gap(f"the candidate lacks {shortfall.lacking}", entry=next(iter(results), None))


def _idle_kernels(alignment: Alignment, lost: Sequence[Entry]) -> Iterator[Gap]:
    """A lone kernel must give some result, and fill each buffer that the reference's fills."""
    reference, missing = alignment.reference, set(lost)
    for ours, theirs, _ in alignment.calls:
        if not (ours.is_kernel and ours.parent is None):
            continue
        results = reference.tensors_of(ours, Role.OUTPUT)
        compared = {result.checksum for result in results if result not in missing}
        given = {CHANGED + e.slot: e for e in alignment.candidate.tensors_of(theirs, Role.INPUT)}
        unwritten = [
            result
            for result in results
            if result.checksum not in compared and (not compared or result.slot in given)
        ]
        if unwritten:
            names = listed(result.name for result in unwritten)
            where = f" for {ours.case_text}" if ours.case else ""
            yield Gap(f"the candidate's {theirs.path} gives no {names}{where}", entry=unwritten[0])


def _partings(alignment: Alignment) -> Iterator[Gap]:
    if any(pair.evidence == CHOSEN_TOKENS for pair in alignment.pairs):
        return  # They were judged.
    unexplained = (p for p in alignment.partings if not (p.is_near_tie or p.is_after_training))
    if parting := next(unexplained, None):
        yield Gap(f"{parting}. Check how each side chooses a token", Verdict.INCONCLUSIVE)


def _other_orders(pairs: Sequence[Pair]) -> Iterator[Gap]:
    """No trace tells rows that were never put back in order from rows that need not be."""
    for entry in dict.fromkeys(p.reference.entry for p in pairs if p.evidence == OTHER_ORDER):
        rule = shlex.quote(f"{entry.stage}:{entry.name}:ignore")
        what = f"{entry.name} holds its rows in another order, that of each side's batches"
        way_out = f"Put them back in order or, if that is meant, leave it out: --tol {rule}"
        yield Gap(f"{what}. {way_out}", Verdict.INCONCLUSIVE, entry)


def _with_elements(pairs: Sequence[Pair]) -> list[Pair]:
    return [p for p in pairs if p.reference.size and not p.reference.entry.absent and _is_kept(p)]


def _is_kept(pair: Pair) -> bool:
    return pair.keep is None or bool(pair.keep.any())


def is_output(pair: Pair) -> bool:
    entry = pair.reference.entry
    if Role.NAMED in (entry.role, pair.candidate.entry.role):
        return True
    return entry.role is not Role.INPUT and entry.stage is not Stage.PARAMETERS


def _moment(entry: Entry) -> tuple[int, Stage]:
    return entry.step, entry.stage


def _moments(trace: Trace) -> set[tuple[int, Stage]]:
    """An optimizer with no state, such as plain SGD, still counts as having run."""
    return {*map(_moment, trace), *((run.step, Stage.OPTIMIZER) for run in trace.optimizer_runs)}

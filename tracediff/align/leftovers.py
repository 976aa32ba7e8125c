"""Says, for each tensor that has no partner, why not."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tracediff.align.model import Pair, SideName, TokenMismatch, Unpaired, UnpairedKind, weight_key
from tracediff.align.padding import is_mask
from tracediff.align.side import Side, belongs_to_weight
from tracediff.align.tensors.of_calls import CallPair
from tracediff.align.weights.links import Links
from tracediff.grouping import grouped
from tracediff.measure.gathering import in_blocks
from tracediff.measure.view import View
from tracediff.text import listed
from tracediff.trace.model import Entry, Role

_AT_ONCE = 1 << 18


def leftovers(
    links: Links,
    pairs: Sequence[Pair],
    calls: Sequence[CallPair],
    folded_into: Mapping[Entry, str],
    token_mismatches: Sequence[TokenMismatch],
) -> Iterator[Unpaired]:
    """The tensors of both sides that are in none of the pairs."""
    paired = {entry for pair in pairs for entry in pair.entries}
    paired_calls = {call for pair in calls for call in (pair.reference, pair.candidate)}
    parted = {mismatch.step for mismatch in token_mismatches}
    sides: Sequence[tuple[SideName, Side, Side]] = (
        ("reference", links.reference, links.candidate),
        ("candidate", links.candidate, links.reference),
    )
    for name, side, other in sides:
        stages = {(entry.step, entry.stage) for entry in other.trace}
        matrices = (e for e in side.weights.values() if e in paired and len(e.shape) > 1)
        names_by_bits = {entry.checksum: entry.name for entry in matrices if entry.checksum}

        for entry in side.trace:
            if entry in paired:
                continue
            kind = UnpairedKind.UNMATCHED
            if entry in folded_into:
                kind, reason = UnpairedKind.FOLDED, f"folded into {folded_into[entry]}"
            elif entry.role is Role.RESULT:
                reason = "the other side makes no such result"
            elif (entry.step, entry.stage) not in stages:
                reason = f"the other side has no {entry.stage} at step {entry.step}"
            elif belongs_to_weight(entry):
                key = weight_key(entry)
                paired_name = names_by_bits.get(side.weights[key].checksum or "", key[1])
                if paired_name != key[1]:
                    kind, reason = UnpairedKind.TIED, f"tied to {paired_name}"
                elif not links.is_free(side, key):
                    reason = f"the other side's weight has no such {entry.role} in this step"
                elif rivals := links.rivals.get((name, key)):
                    kind = UnpairedKind.AMBIGUOUS
                    reason = f"ambiguous: its module could be {listed(rivals)}"
                else:
                    reason = "no weight of the other side matches"
            elif entry.call is None or entry.role is Role.NAMED:
                reason = "the other side has nothing by this name, or not as often"
            elif side.trace.is_overwritten(entry):
                reason = "the kernel writes over it, so it may have held anything"
            elif side.trace.calls[entry.call] in paired_calls:
                reason = _reason_within_call(entry)
            elif side.trace.root_of(entry.call) in paired_calls or entry.step not in parted:
                reason = "no call of the other side matches"
            else:
                reason = "after the generated tokens parted"
            yield Unpaired(name, entry, reason, kind)
    for entry in _paired_in_part(links):
        yield Unpaired("reference", entry, "the other side has only a part of this weight")


def _paired_in_part(links: Links) -> Iterator[Entry]:
    """Saved weights whose rest holds more than zeros. No output would show a fault there."""
    for entry, own in grouped(links.all, lambda link: link.reference.entry).items():
        parts = {link.reference for link in own}
        if (
            entry.role is not Role.NAMED
            or View(entry).is_sampled
            or any(link.fixed for link in own)
        ):
            continue
        has_rest = not entry.absent and sum(part.size for part in parts) < entry.size
        if has_rest and sum(map(_nonzero_count, parts)) < _nonzero_count(View(entry)):
            yield entry


def _nonzero_count(view: View) -> int:
    return sum(int(np.count_nonzero(block)) for block in in_blocks(view.elements(), _AT_ONCE))


def _reason_within_call(entry: Entry) -> str:
    if entry.cached:
        return "the two sides keep their caches differently"
    if is_mask(entry):
        return "the other side's call has no such mask, or encodes it differently"
    return f"the other side's call has no such {entry.role.replace('_', ' ')}"

"""What became of every tensor, in the words that stand beside the verdict."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from tracediff.judge.model import Judgement, Standing, Status
from tracediff.report.findings import UNPAIRED

MEANINGS: dict[str, str] = {
    Status.FAIL: "Differs, though all that it was computed from agrees.",
    Status.INCONCLUSIVE: "Differs, perhaps by chance, as after a random draw.",
    Status.INHERITED: "Computed from a tensor that differs, so not a new fault.",
    Status.EXCUSED: "Differs, for a known reason that is no fault.",
    Status.PASS: "Agrees, within the error that is allowed.",
    UNPAIRED: "Has no partner on the other side to compare it with.",
}
_UNPAIRED_STATES = {
    Standing.OPEN: "Nothing else shows that it is right.",
    Standing.COVERED: "What is computed from it was compared.",
    Standing.UNUSED: "A cache, or a result that nothing needs.",
}


@dataclass(frozen=True)
class LedgerRow:
    count: int
    name: str
    meaning: str
    is_part: bool = False
    """Whether it counts some of the tensors of the status above it."""


def ledger_of(judgement: Judgement) -> list[LedgerRow]:
    return [row for row in _rows(judgement) if row.count]


def _rows(judgement: Judgement) -> Iterator[LedgerRow]:
    counts = Counter[str](ruling.status for ruling in judgement.rulings)
    counts[UNPAIRED] = len(judgement.unpaired)
    for status, meaning in MEANINGS.items():
        yield LedgerRow(counts[status], status, meaning)
        if status == Status.PASS:
            noisy = sum(ruling.too_noisy is not None for ruling in judgement.rulings)
            yield LedgerRow(noisy, Standing.OPEN, "A fault would have passed too.", is_part=True)
        elif status == UNPAIRED:
            yield from _kinds_of_unpaired(judgement)
    yield LedgerRow(len(judgement.unmeasured), "unmeasured", "A sketch is too little to compare.")
    yield LedgerRow(judgement.ignored, "ignored", "Left out by the options or the config.")


def _kinds_of_unpaired(judgement: Judgement) -> Iterator[LedgerRow]:
    ref = [item.entry for item in judgement.unpaired if item.side == "reference"]
    states = Counter(judgement.ledger.standings.get(entry) for entry in ref)
    for state, meaning in _UNPAIRED_STATES.items():
        yield LedgerRow(states[state], state, meaning, is_part=True)
    cand = len(judgement.unpaired) - len(ref)
    yield LedgerRow(cand, "extra", "Only the candidate has it.", is_part=True)

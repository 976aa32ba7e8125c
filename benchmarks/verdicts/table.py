"""The table's rows: how each is judged, and how the table is read and written."""

import csv
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from benchmarks.verdicts.recordings import traces_of
from tracediff.golden.archive import write_archive
from tracediff.judge.model import Judgement, Status
from tracediff.pipeline import result_of

TABLE = Path(__file__).with_name("table.tsv")
FULL, SKETCH = "full", "sketch"


@dataclass(frozen=True, order=True)
class TableRow:
    """What the judge says of one case, with the reference in full or as a sketch."""

    case: str
    reference: str = FULL
    verdict: str = ""
    place: str = ""
    """The stage and module of the first divergence."""
    share: str = ""
    """Of its allowance: what the first divergence used, or else the closest pair that passed."""

    @property
    def is_faulty(self) -> bool:
        return self.case.split("/")[1] != "correct"

    @property
    def outcome(self) -> tuple[str, str]:
        """All but the share, which moves a little with the processor."""
        return self.verdict, self.place

    def __str__(self) -> str:
        return "  ".join(filter(None, astuple(self)))


def traces_for(row: TableRow) -> tuple[Path, Path]:
    """A row's reference and candidate. A sketch is made afresh, as the cache's key ignores that."""
    reference, candidate = traces_of(row.case)
    if row.reference == SKETCH:
        full, reference = reference, reference.with_suffix(".zip")
        write_archive(str(full), str(reference), sketch=True, force=True)
    return reference, candidate


def judged(row: TableRow) -> TableRow:
    """The row as today's judge fills it in."""
    reference, candidate = traces_for(row)
    judgement = result_of(reference, [candidate]).worst.judgement
    return TableRow(row.case, row.reference, judgement.verdict, *_place_and_share(judgement))


def read_table() -> list[TableRow]:
    with TABLE.open(newline="") as file:
        return [TableRow(**row) for row in csv.DictReader(file, delimiter="\t")]


def write_table(rows: Iterable[TableRow]) -> None:
    with TABLE.open("w", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(field.name for field in fields(TableRow))
        writer.writerows(map(astuple, sorted(rows)))


def _place_and_share(judgement: Judgement) -> tuple[str, str]:
    if judgement.divergences:
        first = judgement.divergences[0]
        return f"{first.ruling.entry.stage} {first.reference}", f"{first.ruling.check.share:.2g}"
    shares = (r.check.share for r in judgement.rulings if r.status is Status.PASS)
    return "", f"{max(shares, default=0):.2g}"

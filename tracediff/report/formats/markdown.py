"""The report as GitHub's Markdown, short enough for a comment on a pull request."""

import re
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby

from tracediff.judge.model import Status, Verdict
from tracediff.report.content import tables
from tracediff.report.content.overview import overview_of
from tracediff.report.content.pieces import Cell, Lines, Listing, Piece, Prominence, Summary, Table
from tracediff.report.content.summary import summary_of
from tracediff.report.findings import Findings
from tracediff.report.result import Result
from tracediff.text import clipped, printable

MOST_BYTES = 60_000
"""GitHub allows a comment 65,536 characters. The rest is left for whoever posts it."""

_ROW_LIMITS = (100, 25, 5, 0)
_UNFOLDED_ROWS = 10
_LONGEST_TEXT = 600
_MARKS = {Verdict.PASS: "✅", Verdict.FAIL: "❌", Verdict.INCONCLUSIVE: "⚠️"}
_CUT_SHORT = "The rest does not fit here; `--html` and `--json` hold all of it."
_PLAIN_WORD = re.compile(r"\(?([^\W_]|['%+-]|(?<=\d)[.,](?=\d))*\)?[,;:.]?")


def as_markdown(result: Result) -> str:
    for most in _ROW_LIMITS:
        blocks = list(_document(result, most))
        if _size(blocks) <= MOST_BYTES:
            return "\n\n".join(blocks) + "\n"
    while _size([*blocks, _CUT_SHORT]) > MOST_BYTES:
        blocks.pop()
    return "\n\n".join([*blocks, _CUT_SHORT]) + "\n"


def _document(result: Result, most: int) -> Iterator[str]:
    if not result.peers:
        yield from _comparison(result.worst, most)
        return
    yield from _summary(overview_of(result), most)
    for number, findings in enumerate(result.comparisons, start=2):
        title = f"{_MARKS[findings.verdict]} Trace {number} against the reference"
        yield _folded(title, list(_comparison(findings, most)), is_open=findings is result.worst)


def _comparison(findings: Findings, most: int) -> Iterator[str]:
    alignment = findings.judgement.alignment
    heading, *blocks = _summary(summary_of(findings), most)
    yield heading
    ref, cand = _code(alignment.reference.path), _code(alignment.candidate.path)
    yield f"Reference {ref}, candidate {cand}"
    yield from blocks
    differing = [r for r in findings.judgement.rulings if r.status is not Status.PASS]
    if differing:
        differing.sort(key=lambda ruling: ruling.status is not Status.FAIL)
        yield _folded_piece(tables.pairs("Tensors that differ", differing), most)


def _summary(summary: Summary, most: int) -> Iterator[str]:
    yield f"### {_MARKS[summary.verdict]} {summary.verdict.upper()}: {_prose(summary.headline)}"
    for piece in summary.of_prominence(*Prominence):
        is_long = piece.prominence is Prominence.BRIEF and len(piece.rows) > _UNFOLDED_ROWS
        if is_long or piece.prominence is Prominence.DETAIL:
            yield _folded_piece(piece, most)
        elif piece.prominence is Prominence.LEAD:
            yield _piece(piece)
        else:
            yield f"**{_prose(piece.title)}**\n\n{_piece(piece)}"


def _folded_piece(piece: Piece, most: int) -> str:
    return _folded(f"{piece.title} ({len(piece.rows):,})", [_piece(piece.abridged(most))])


def _folded(title: str, blocks: Sequence[str], *, is_open: bool = False) -> str:
    start = f"<details{' open' if is_open else ''}><summary>{escape(_visible(title))}</summary>"
    return "\n\n".join([start, *blocks, "</details>"])


def _piece(piece: Piece) -> str:
    if isinstance(piece, Lines):
        lines = [
            f"- **{_prose(line.label)}** {(_code if line.is_code else _prose)(line.text)}"
            for line in piece.rows
        ]
    elif isinstance(piece, Listing):
        rows = list(map(_visible, piece.rows))
        fence = "`" * max(3, _longest_backticks(" ".join(rows)) + 1)
        lines = [fence, *rows, fence]
    else:
        lines = list(_table(piece))
    return "\n".join([*lines, *(["", f"and {piece.left_out:,} more"] if piece.left_out else [])])


def _table(table: Table) -> Iterator[str]:
    def text(cell: Cell) -> str:
        mark = f"{_MARKS[cell.tone]} " if cell.tone else ""
        return mark + _prose(cell.text).replace("|", "\\|")

    header, *rows = [list(map(Cell, table.header)), *table.cells]
    yield f"| {' | '.join(map(text, header))} |"
    yield f"|{'|'.join('---' if n < table.left else '--:' for n in range(len(header)))}|"
    yield from (f"| {' | '.join(map(text, row))} |" for row in rows)


def _prose(text: str) -> str:
    """All but plain words become code: a backslash would not stop a link or an @mention."""
    runs = groupby(_visible(text).split(" "), lambda word: bool(_PLAIN_WORD.fullmatch(word)))
    return " ".join(" ".join(words) if plain else _span(" ".join(words)) for plain, words in runs)


def _code(text: str) -> str:
    return _span(_visible(text))


def _span(text: str) -> str:
    ticks = "`" * (_longest_backticks(text) + 1)
    padding = " " if "`" in text or not text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def _visible(text: str) -> str:
    return clipped(printable(text), _LONGEST_TEXT)


def _longest_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _size(blocks: Sequence[str]) -> int:
    return sum(len(block.encode()) + 2 for block in blocks)

"""The report as lines for a terminal: one screen, unless everything is asked for."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rich.text import Text

from tracediff.judge.model import Verdict
from tracediff.report.content import tables
from tracediff.report.content.overview import overview_of
from tracediff.report.content.pieces import Lines, Listing, Piece, Prominence, Summary
from tracediff.report.content.summary import summary_of
from tracediff.report.findings import Findings
from tracediff.report.formats.console import INDENT, SCREEN, labelled, plain, table
from tracediff.report.result import Result

COLOURS = {Verdict.PASS: "green", Verdict.FAIL: "red", Verdict.INCONCLUSIVE: "yellow", None: ""}
_ROW_LIMITS = (8, 6, 4, 2, 1, 0)


def screenful(result: Result, screen: tuple[int, int] = SCREEN) -> list[Text]:
    summaries = [summary_of(result.worst)]
    if result.peers:
        shown = [] if result.verdict is Verdict.PASS else [_named(result.worst)]
        summaries = [overview_of(result), *shown]
    return fitted(summaries, screen)


def fitted(summaries: Sequence[Summary], screen: tuple[int, int] = SCREEN) -> list[Text]:
    """Lists are cut shorter until the report fits. What is essential is never cut."""
    columns, height = screen
    for most in _ROW_LIMITS:
        lines = _spaced(block for summary in summaries for block in _blocks(summary, most))
        if sum(math.ceil(line.cell_len / columns) or 1 for line in lines) <= height:
            break
    return lines


def everything(result: Result) -> list[Text]:
    blocks = list(_blocks(overview_of(result))) if result.peers else []
    for findings in result.comparisons:
        blocks += _blocks(_named(findings) if result.peers else summary_of(findings))
        judgement = findings.judgement
        listings = tables.pairs("Tensors", judgement.rulings), tables.unpaired(judgement.unpaired)
        blocks += [piece_lines(listing) for listing in listings if listing.rows]
    return _spaced(blocks)


def in_full(summaries: Iterable[Summary]) -> list[Text]:
    return _spaced(block for summary in summaries for block in _blocks(summary))


def piece_lines(piece: Piece) -> Iterator[Text]:
    if isinstance(piece, Lines):
        yield from (labelled(line.label, line.text, COLOURS[line.tone]) for line in piece.rows)
    elif isinstance(piece, Listing):
        yield from (plain(INDENT + line) for line in piece.rows)
    elif piece.rows:
        rows = ([plain(cell.text, COLOURS[cell.tone]) for cell in row] for row in piece.cells)
        yield from table(piece.header, rows, piece.left)
    if piece.left_out:
        more = f"{piece.left_out:,} {'more' if piece.rows else 'lines'}"
        yield plain(f"{INDENT}{piece.title.lower()}: -v shows {more}", "dim")


def _named(findings: Findings) -> Summary:
    summary, path = summary_of(findings), findings.judgement.alignment.candidate.path
    return replace(summary, headline=f"{path}: {summary.headline}")


def _blocks(summary: Summary, most: int | None = None) -> Iterator[Iterable[Text]]:
    verdict = summary.verdict.upper(), f"bold {COLOURS[summary.verdict]}"
    yield [Text.assemble(verdict, "  ", plain(summary.headline))]
    if most is None:
        yield from map(piece_lines, summary.of_prominence(*Prominence))
    else:
        shown = summary.of_prominence(Prominence.LEAD, Prominence.KEY, Prominence.BRIEF)
        pieces = [piece.abridged(most) for piece in shown]
        yield from (piece_lines(piece) for piece in pieces if piece.rows)
        yield [line for piece in pieces if not piece.rows for line in piece_lines(piece)]


def _spaced(blocks: Iterable[Iterable[Text]]) -> list[Text]:
    return [line for block in filter(None, map(list, blocks)) for line in (Text(), *block)][1:]

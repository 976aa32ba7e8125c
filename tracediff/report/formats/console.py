"""Lines and tables for the terminal, in which users' text is only ever text."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from tracediff.streams import until_reader_leaves
from tracediff.text import printable

INDENT = "  "
SCREEN = 120, 40
"""The columns and lines to fill where no terminal gives its own."""

_IN_ASCII = str.maketrans("▁▂▃▄▅▆▇█░▒▓·│▲", "__--==##:+*.|^")
_SHORTEST_SCREEN = 24


def plain(text: object, style: str = "") -> Text:
    return Text(printable(str(text)), style)


def labelled(label: str, text: object, style: str = "") -> Text:
    return Text.assemble(INDENT, (f"{label:<10}", style or "dim"), plain(text))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> Iterator[Text]:
    """The first `left` columns are aligned left, and the others right. Nothing is cut."""
    lines = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    lines.insert(0, [plain(title, "dim") for title in header])
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    for cells in lines:
        for number, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            cell.align("left" if number < left else "right", width)
        line = Text(INDENT) + Text("  ").join(cells)
        line.rstrip()
        yield line


def screen() -> tuple[int, int]:
    """The columns and lines that a report may fill, leaving room for the command and the prompt."""
    if not sys.stdout.isatty():
        return SCREEN
    columns, lines = shutil.get_terminal_size()
    return columns, max(lines, _SHORTEST_SCREEN) - 2


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with status 1, which says that the traces differ.


@until_reader_leaves()
def show(lines: Iterable[Text]) -> None:
    """In colour on a terminal; plain when piped or under NO_COLOR."""
    console = _Console(soft_wrap=True)
    if console.no_color:
        console = _Console(soft_wrap=True, color_system=None)
    encoding = console.encoding
    for line in lines:
        try:
            line.plain.encode(encoding)
        except UnicodeError:
            spelt = line.plain.translate(_IN_ASCII).encode(encoding, "backslashreplace")
            line = Text(spelt.decode(encoding))
        console.print(line)

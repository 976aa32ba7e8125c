"""Writes the files and the errors that commands produce."""

from pathlib import Path

import click

from tracediff.errors import TracediffError
from tracediff.streams import until_reader_leaves
from tracediff.text import printable

COULD_NOT_TELL = 2
INTERRUPTED = 130


def print_error(error: TracediffError) -> None:
    click.echo(f"tracediff: {printable(str(error))}", err=True)


def write_file(path: Path, text: str) -> None:
    """`-` is standard output."""
    if path == Path("-"):
        with until_reader_leaves():
            click.echo(text, nl=False)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise TracediffError(
            f"cannot write {path}: {error.strerror}. Choose another path."
        ) from None

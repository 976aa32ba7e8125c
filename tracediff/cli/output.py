"""Writes the files and the errors that commands produce."""

from contextlib import nullcontext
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
    """`-` is standard output. A file is replaced whole, or not at all."""
    from tracediff.drafts import drafted

    if path == Path("-"):
        with until_reader_leaves():
            click.echo(text, nl=False)
        return
    try:
        is_stream = path.exists() and not path.is_file()  # Such as /dev/stdout, or a pipe.
        with nullcontext(path) if is_stream else drafted(path) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise TracediffError(
            f"cannot write {path}: {error.strerror}. Choose another path."
        ) from None

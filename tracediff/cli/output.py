"""Writes the files that commands produce."""

from pathlib import Path

import click

from tracediff.errors import TracediffError


def write_file(path: Path, text: str) -> None:
    """`-` is standard output."""
    if path == Path("-"):
        click.echo(text, nl=False)
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise TracediffError(
            f"cannot write {path}: {error.strerror}. Choose another path."
        ) from None

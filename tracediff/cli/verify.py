"""`tracediff verify`."""

import click

from tracediff.cli.completion import PATH_OR_URL
from tracediff.errors import TracediffError
from tracediff.text import counted, printable


@click.command()
@click.argument("trace", type=PATH_OR_URL)
def verify(trace: str) -> None:
    """Check every checksum of TRACE. Exit status 2 if it is damaged or incomplete."""
    from tracediff.measure.verification import audit
    from tracediff.trace import opening
    from tracediff.trace.free_text import concealed

    opened = concealed(opening.open(trace))
    audit(opened)
    if opened.unread:
        raise TracediffError(opened.unread[0].reason)
    tensors = counted(len(opened), "tensor")
    if not opened.complete:
        raise TracediffError(
            f"{opened.path} is incomplete: {opened.ending}. No damage was found in its {tensors}. "
            "Copy or record it again."
        )
    if any(entry.checksum for entry in opened):
        click.echo(printable(f"OK  {opened.path}: {tensors}, complete, every checksum matches"))
    else:
        click.echo(printable(f"OK  {opened.path}: {tensors}, with no checksums of tracediff's"))

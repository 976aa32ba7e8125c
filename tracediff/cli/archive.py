"""`tracediff archive`."""

from typing import Any

import click

from tracediff.cli.completion import PATH_OR_URL, STAGE
from tracediff.text import byte_size, counted, printable


@click.command()
@click.argument("trace", type=PATH_OR_URL)
@click.argument("destination", type=PATH_OR_URL)
@click.option("--stage", "stages", multiple=True, type=STAGE, help="Keep only these stages.")
@click.option("--include", multiple=True, metavar="GLOB", help="Keep only these modules.")
@click.option("--sketch", is_flag=True, help="Keep only a small sketch of each large tensor.")
@click.option(
    "--baseline",
    type=PATH_OR_URL,
    metavar="TRACE",
    help="Store the noise that this baseline shows.",
)
@click.option("--anonymous", is_flag=True, help="Drop the host, paths, command line and time.")
@click.option("--force", is_flag=True, help="Replace the archive that is already there.")
def archive(
    trace: str,
    destination: str,
    stages: tuple[str, ...],
    include: tuple[str, ...],
    **options: Any,
) -> None:
    """Write TRACE as one compressed zip, at a path or a URL. Every command reads it in place."""
    from tracediff.golden.archive import write_archive
    from tracediff.golden.selection import Selection
    from tracediff.trace.stores.urls import shown

    selection = Selection.parse(stages, include)
    made = write_archive(trace, destination, selection, **options)
    size = f"{counted(made.tensors, 'tensor')} ({byte_size(made.byte_count)})"
    lines = [f"archived {size} in {shown(destination)}"]
    if made.sketched:
        lines.append(f"{made.sketched:,} of them are sketched, so their errors will be estimates")
    if not made.source.complete:
        lines.append(f"it is incomplete, so no comparison with it can pass: {made.source.ending}")
    for line in lines:
        click.echo(printable(f"tracediff: {line}"), err=True)

"""`tracediff extract`."""

from pathlib import Path

import click

from tracediff.cli.completion import PATH, PATH_OR_URL
from tracediff.text import byte_size, printable


@click.command()
@click.argument("trace", type=PATH_OR_URL)
@click.argument("module")
@click.option("-o", "--output", required=True, type=PATH, metavar="TRACE", help="Where to write.")
@click.option("--step", type=click.IntRange(0), help="The step to take it from. [the first]")
@click.option("--force", is_flag=True, help="Replace the trace that is already there.")
def extract(trace: str, module: str, output: Path, step: int | None, force: bool) -> None:
    """Write a trace of one call of MODULE, for a bug report or a unit test.

    MODULE#2 is its second call in the step.
    """
    from tracediff.replay.extraction import extract_call

    size = byte_size(extract_call(trace, module, output, step=step, force=force))
    click.echo(printable(f"tracediff: wrote {module} ({size}) to {output}"), err=True)

"""`tracediff extract`."""

from pathlib import Path

import click

from tracediff.cli.completion import PATH, PATH_OR_URL
from tracediff.text import byte_size, counted, listed, printable


@click.command()
@click.argument("trace", type=PATH_OR_URL)
@click.argument("module")
@click.option("-o", "--output", required=True, type=PATH, metavar="TRACE", help="Where to write.")
@click.option("--step", type=click.IntRange(0), help="The step to take it from. [the first]")
@click.option(
    "--model", type=PATH, metavar="FILE", help="The recorded .onnx file, if it has moved."
)
@click.option("--plain", is_flag=True, help="Write a folder of raw arrays, for another language.")
@click.option("--force", is_flag=True, help="Replace what is already there.")
def extract(
    trace: str,
    module: str,
    output: Path,
    step: int | None,
    model: Path | None,
    plain: bool,
    force: bool,
) -> None:
    """Write a trace of one call of MODULE, for a bug report or a unit test.

    MODULE#2 is its second call in the step. With -o NAME.onnx, a module of an ONNX model is
    written as a model of its own.
    """
    from tracediff.replay.extraction import extract_call
    from tracediff.replay.graph_extraction import can_extract_to, extract_graph
    from tracediff.replay.plain_extraction import extract_plain

    if plain:
        count = extract_plain(trace, module, output, step=step, force=force)
        click.echo(printable(f"tracediff: wrote {counted(count, 'array')} to {output}"), err=True)
        return
    if can_extract_to(output):
        files = extract_graph(trace, module, output, model=model, step=step, force=force)
        click.echo(printable(f"tracediff: wrote {module} to {listed(map(str, files))}"), err=True)
        return
    if model:
        raise click.UsageError("--model is for an output that ends in .onnx.")
    size = byte_size(extract_call(trace, module, output, step=step, force=force))
    click.echo(printable(f"tracediff: wrote {module} ({size}) to {output}"), err=True)

"""`tracediff show`."""

from pathlib import Path

import click

from tracediff.cli.completion import PATH_OR_URL


@click.command()
@click.argument("path", type=PATH_OR_URL, metavar="TRACE_OR_FOLDER")
@click.argument("name", required=False)
@click.option("-v", "--verbose", is_flag=True, help="List every tensor.")
def show(path: str, name: str | None, verbose: bool) -> None:
    """Describe a folder of traces, a trace, or the tensors that NAME or a glob selects."""
    from tracediff.report import trace_views
    from tracediff.report.formats import console
    from tracediff.trace import opening
    from tracediff.trace.free_text import concealed
    from tracediff.trace.stores.urls import is_url

    if name is not None:
        console.show(trace_views.tensor_lines(concealed(opening.open(path)), name))
    elif not is_url(path) and (traces := opening.traces_in(Path(path))):
        console.show(trace_views.folder_lines(traces))
    else:
        console.show(trace_views.trace_lines(concealed(opening.open(path)), verbose=verbose))

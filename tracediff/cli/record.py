"""`tracediff record`."""

import sys
from pathlib import Path
from typing import Any

import click

from tracediff.capture.options import Options
from tracediff.cli.completion import PATH, PATH_OR_URL, STAGE
from tracediff.cli.options import as_words, options
from tracediff.cli.program import ChosenProgram, output_options, program_options, sandbox_option

recording_options = options(
    click.option("--include", multiple=True, metavar="GLOB", help="Keep only these modules."),
    click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out these modules."),
    click.option("--depth", type=int, help="Keep calls at most this far below the model."),
    click.option(
        "--steps", metavar="STEPS", help="The steps to keep in full: 0:5,100 or all. [0:3]"
    ),
    click.option("--activation-grads", is_flag=True, help="Keep the gradients of activations too."),
    click.option("--no-dropout", is_flag=True, help="Turn dropout off."),
    click.option(
        "--no-lines", is_flag=True, help="Leave out operations, their lines, and results."
    ),
)


@click.command(context_settings={"allow_interspersed_args": False})
@output_options
@click.option("--shown-as", type=PATH, hidden=True)  # Where `check` will move the trace.
@program_options
@click.option("--stage", "stages", multiple=True, type=STAGE, help="Keep only these stages.")
@recording_options
@click.option(
    "--sketch-weights", is_flag=True, help="Keep 2 kB of each large weight, not all of it."
)
@click.option("--noise", is_flag=True, help="Run it again to measure what rounding does to it.")
@sandbox_option
@click.argument("words", nargs=-1, type=PATH_OR_URL, metavar="[SCRIPT [ARGS]...]")
def record(
    output: Path,
    words: tuple[str, ...],
    force: bool,
    shown_as: Path | None,
    noise: bool,
    no_sandbox: bool,
    **given: Any,
) -> None:
    """Run a script, unchanged, and record its tensors. All after SCRIPT belongs to the script."""
    from tracediff.capture.programs.launcher import starter_of_workers

    program, context = ChosenProgram.take(words, given), click.get_current_context()
    chosen = Options.parse(**given)
    program.check()
    start = starter_of_workers(words[0]) if program.is_module else None
    if noise and (start or program.is_native):
        raise click.UsageError("--noise needs a Python program that runs in one process.")
    if start:
        own = list(as_words(context.command, context.params | {"is_module": None}))
        sys.exit(start(words[1:], ["record", *own]))
    if noise:
        from tracediff.replay.noise import record_with_noise

        own = list(as_words(context.command, given))
        settings = {"force": force, "sandboxes": not no_sandbox}
        sys.exit(record_with_noise(program.command_words, output, chosen, own, **settings))
    sys.exit(program.record(output, chosen, force=force, shown_as=shown_as or output))

"""`tracediff replay`."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracediff.cli.completion import PATH, PATH_OR_URL
from tracediff.cli.output import COULD_NOT_TELL, print_error
from tracediff.cli.program import Program, program_options
from tracediff.errors import TracediffError
from tracediff.replay.mode import Mode

if TYPE_CHECKING:
    from tracediff.replay.passes import Pass


class _ReferenceAmongOptions(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Options may follow REFERENCE, but all after SCRIPT belongs to the script."""
        options = [p for p in self.get_params(ctx) if isinstance(p, click.Option)]
        takes_value = {name for option in options if not option.is_flag for name in option.opts}
        first = 0
        while first < len(args) and args[first].startswith("-"):
            first += 2 if args[first] in takes_value else 1
        if first < len(args):
            args = [f"--reference={args[first]}", *args[:first], *args[first + 1 :]]
        return super().parse_args(ctx, args)


@click.command(cls=_ReferenceAmongOptions, context_settings={"allow_interspersed_args": False})
@click.option("--reference", hidden=True)
@click.option("--weights", is_flag=True, help="Give the model the reference's parameters too.")
@click.option("--isolate", is_flag=True, help="Give every module the reference's inputs.")
@click.option("--upcast", is_flag=True, help="Run a half-precision port in float32.")
@click.option("--stress", is_flag=True, help="Also run each module on variants of its input.")
@click.option("--config", type=PATH, metavar="FILE", help="Pairing rules, such as a saved map.")
@program_options
@click.argument("words", nargs=-1, type=PATH_OR_URL, metavar="REFERENCE [SCRIPT [ARGS]...]")
def replay(
    reference: str | None,
    output: Path,
    words: tuple[str, ...],
    force: bool,
    config: Path | None,
    **given: Any,
) -> None:
    """Record a script, unchanged, while feeding its model the values in REFERENCE."""
    from tracediff.capture.programs.launcher import starter_of_workers
    from tracediff.replay import passes
    from tracediff.trace.destination import claim
    from tracediff.trace.stores.urls import is_url

    if reference is None:
        raise click.UsageError("give the REFERENCE trace to replay.")
    program = Program.take(words, given)
    reference = reference if is_url(reference) else str(Path(reference).absolute())
    final = passes.Pass(reference, output, Mode(**given), config and config.absolute())
    program.check()
    if program.is_module and starter_of_workers(words[0]):
        raise TracediffError(f"{words[0]} starts several ranks, {passes.ONE_PROCESS_ONLY}")
    passes.check(final)
    claim(output, force=force).abandon()  # Refuse a bad path now, not after the dry run.

    def perform(run: "Pass") -> None:
        sys.exit(program.record(output, run.options(), force=force))

    passes.replay(final, partial(_run_dry, program), perform)


def _run_dry(program: Program, run: "Pass") -> None:
    """In a process of its own, since a script is written to run once."""
    from multiprocessing import get_context

    click.echo("tracediff: running the program to learn which tensor is which", err=True)
    process = get_context("spawn").Process(target=_quietly, args=(program, run))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(process.exitcode if process.exitcode > 0 else COULD_NOT_TELL)


def _quietly(program: Program, run: "Pass") -> None:
    from multiprocessing import set_start_method

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    set_start_method(None, force=True)
    try:
        sys.exit(program.record(run.output, run.options(), force=False, quiet=True))
    except TracediffError as error:
        print_error(error)
        sys.exit(COULD_NOT_TELL)

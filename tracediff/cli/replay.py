"""`tracediff replay`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tracediff.cli.completion import PATH, PATH_OR_URL
from tracediff.cli.program import ChosenProgram, output_options, program_options, sandbox_option
from tracediff.errors import TracediffError
from tracediff.replay.mode import Mode
from tracediff.streams import warn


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
@sandbox_option
@output_options
@program_options
@click.argument("words", nargs=-1, type=PATH_OR_URL, metavar="REFERENCE [SCRIPT [ARGS]...]")
def replay(
    reference: str | None,
    output: Path,
    words: tuple[str, ...],
    force: bool,
    config: Path | None,
    no_sandbox: bool,
    **given: Any,
) -> None:
    """Record a script, unchanged, while feeding its model the values in REFERENCE.

    The files that the script writes are thrown away.
    """
    from tracediff.capture.programs.launcher import starter_of_workers
    from tracediff.replay import passes, processes
    from tracediff.runs import runner
    from tracediff.runs.command import Command
    from tracediff.trace.destination import check_claim, move_in
    from tracediff.trace.journal import journals
    from tracediff.trace.stores.urls import is_url

    if reference is None:
        raise click.UsageError("give the REFERENCE trace to replay.")
    program = ChosenProgram.take(words, given)
    reference = reference if is_url(reference) else str(Path(reference).absolute())
    final = passes.Pass(reference, output, Mode(**given), config and config.absolute())
    program.check()
    if program.is_module and starter_of_workers(words[0]):
        raise TracediffError(f"{words[0]} starts several ranks, {passes.ONE_PROCESS_ONLY}")
    passes.check(final)
    check_claim(output, force=force)
    status = 0
    with runner.Runner.beside(output.resolve().parent, sandboxes=not no_sandbox) as runs:
        final = replace(final, output=runs.traces / "replay", shown_as=output)
        try:
            processes.replay(runs, runner.Program(Command(program.command_words)), final)
        except processes.RerunError as error:
            status = error.status
        if journals(final.output):
            move_in({output: final.output}, force=force, keeps_previous=bool(status))
    if not status:
        warn("for a verdict, give this trace to `tracediff compare`, after its reference")
    sys.exit(status)


@click.command(hidden=True, context_settings={"allow_interspersed_args": False})
@click.option("--pass", "file", required=True, type=PATH)
@program_options
@click.argument("words", nargs=-1, type=PATH_OR_URL)
def replay_pass(file: Path, words: tuple[str, ...], **given: Any) -> None:
    """One run of a replay, in the process that `replay` or `check` has started for it."""
    from tracediff.replay.processes import read_pass

    run, program = read_pass(file), ChosenProgram.take(words, given)
    shown_as = None if run.is_dry else run.shown_as
    sys.exit(program.record(run.output, run.options(), force=False, shown_as=shown_as))

"""`tracediff record`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from tracediff.capture import launcher, pretrained
from tracediff.capture.api import recording
from tracediff.capture.options import Options
from tracediff.errors import TracediffError
from tracediff.text import byte_size, counted, printable

_INTERRUPTED = 130
_MODEL_OPTIONS = ("model", "backend", "dtype", "device", "prompt", "generate")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", required=True, type=Path, metavar="TRACE", help="Where to write.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option("--force", is_flag=True, help="Replace the trace that is already there.")
@click.option("--include", multiple=True, metavar="GLOB", help="Keep only these modules.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out these modules.")
@click.option("--stage", "stages", multiple=True, metavar="STAGE", help="Keep only these stages.")
@click.option("--depth", type=int, help="Keep calls at most this far below the model.")
@click.option("--steps", metavar="STEPS", help="The steps to keep in full: 0:5,100 or all. [0:3]")
@click.option("--activation-grads", is_flag=True, help="Keep the gradients of activations too.")
@click.option("--no-dropout", is_flag=True, help="Turn dropout off.")
@click.option("--model", metavar="NAME_OR_DIR", help="Run a pretrained model instead of a script.")
@click.option("--backend", metavar="torch|mlx", help="The framework that runs --model.")
@click.option("--dtype", metavar="DTYPE", help="The type that --model runs in. [float32]")
@click.option("--device", metavar="DEVICE", help="The device that --model runs on.")
@click.option("--prompt", metavar="TEXT", help="The text that --model is given.")
@click.option(
    "--generate", type=click.IntRange(0), metavar="N", help="Let --model decode N greedy tokens."
)
@click.argument("program", nargs=-1, type=click.UNPROCESSED, metavar="[SCRIPT [ARGS]...]")
def record(
    output: Path, program: tuple[str, ...], is_module: bool, force: bool, **given: Any
) -> None:
    """Run a script, unchanged, and record its tensors. All after SCRIPT belongs to the script."""
    model = {key: given.pop(key) for key in _MODEL_OPTIONS}
    options = Options.parse(**given)
    run = _script(program, is_module, model) if program else _model(**model)
    status: str | int | None = 0
    process = os.getpid()
    try:
        with recording(output, options, force=force) as session:
            run()
    except TracediffError:
        raise
    except SystemExit as stop:
        status = stop.code
    except BaseException as error:
        launcher.print_program_error(error)
        status = _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
    if not status and os.getpid() == process:  # A forked child ends here too.
        tape = session.tape
        size = f"{counted(tape.entry_count, 'tensor')} ({byte_size(tape.writer.bytes_written)})"
        click.echo(printable(f"tracediff: recorded {size} in {output}"), err=True)
    sys.exit(status)


def _script(program: tuple[str, ...], is_module: bool, model: dict[str, Any]) -> Callable[[], None]:
    if misplaced := [f"--{key}" for key, value in model.items() if value is not None]:
        raise click.UsageError(
            f"{misplaced[0]} is for recording a pretrained model, not a script. Leave out one "
            "of them, or put it after the script's name if it is the script's own option."
        )
    name, *args = program
    if not is_module:
        launcher.check_script(name)
    return partial(launcher.run_module if is_module else launcher.run_script, name, args)


def _model(
    model: str | None,
    backend: str | None,
    dtype: str | None,
    device: str | None,
    prompt: str | None,
    generate: int | None,
) -> Callable[[], object]:
    if model is None:
        raise click.UsageError("give a SCRIPT, -m MODULE, or --model with --backend.")
    if backend is None:
        raise click.UsageError("--model needs --backend torch or --backend mlx.")
    prompt = pretrained.DEFAULT_PROMPT if prompt is None else prompt
    run = pretrained.PretrainedRun(model, dtype or "float32", device, prompt, generate or 0)
    return pretrained.load(backend, run)

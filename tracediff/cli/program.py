"""The options that say what to run, which `record` and `replay` share."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracediff.capture.options import Options
from tracediff.cli.completion import BACKEND, DTYPE, PATH
from tracediff.cli.options import options
from tracediff.cli.output import COULD_NOT_TELL, INTERRUPTED
from tracediff.errors import TracediffError
from tracediff.text import byte_size, counted, printable

if TYPE_CHECKING:
    from tracediff.capture.session import Session

_MODEL_OPTIONS = (
    *("model", "backend", "dtype", "device"),
    *("prompt", "generate", "layers", "padded", "length"),
)
output_options = options(
    click.option(
        "-o", "--output", required=True, type=PATH, metavar="TRACE", help="Where to write."
    ),
    click.option("--force", is_flag=True, help="Replace the trace that is already there."),
)
sandbox_option = click.option(
    "--no-sandbox", is_flag=True, help="Let a program that is run again change your files."
)
model_input_options = options(
    click.option("--prompt", metavar="TEXT", help="The text that --model is given."),
    click.option("--generate", type=click.IntRange(0), metavar="N", help="Decode N greedy tokens."),
    click.option("--layers", type=click.IntRange(1), metavar="N", help="Load the first N layers."),
    click.option(
        "--padded",
        type=click.Choice(["left", "right", "none"]),
        help="Also run a batch that is padded on this side.",
    ),
    click.option(
        "--length", type=click.IntRange(0), metavar="N", help="Also run a prompt of N tokens."
    ),
)
program_options = options(
    click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`."),
    click.option("--exec", "is_native", is_flag=True, help="SCRIPT is a program built on ggml."),
    click.option("--model", metavar="NAME_OR_DIR", help="Run a pretrained model, not a script."),
    click.option(
        "--backend", type=BACKEND, help="What runs --model: torch, mlx, onnx or llama.cpp."
    ),
    click.option("--dtype", type=DTYPE, help="The type that --model runs in. [float32]"),
    click.option("--device", metavar="DEVICE", help="The device that --model runs on."),
    model_input_options,
)


@dataclass(frozen=True)
class ChosenProgram:
    words: tuple[str, ...]
    """The script or module, and its arguments."""
    is_module: bool
    is_native: bool
    model: dict[str, Any]

    @classmethod
    def take(cls, words: tuple[str, ...], given: dict[str, Any]) -> "ChosenProgram":
        """Takes its own options out of `given`."""
        model = {key: given.pop(key) for key in _MODEL_OPTIONS}
        return cls(words, given.pop("is_module"), given.pop("is_native"), model)

    def record(
        self, output: Path, options: Options, *, force: bool, shown_as: Path | None
    ) -> str | int | None:
        """Returns the program's exit status. The trace is said to be in `shown_as`, if given."""
        from tracediff.capture.api import recording
        from tracediff.capture.programs import launcher

        run, process = self._loaded(), os.getpid()
        status: str | int | None = 0
        try:
            with recording(output, options, force=force) as session:
                session.add_environment({"program": self._as_words()})
                run(session)
        except TracediffError:
            raise
        except SystemExit as stop:
            status = stop.code
        except BaseException as error:
            launcher.print_program_error(error)
            status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        if status or os.getpid() != process:  # A forked child ends here too.
            return status
        if session.guard.failure is not None:
            return COULD_NOT_TELL
        if shown_as:
            steps = session.steps
            size = (
                f"{counted(steps.entry_count, 'tensor')} ({byte_size(steps.writer.bytes_written)})"
            )
            who = f"rank {steps.writer.rank} " if steps.writer.ranks > 1 else ""
            click.echo(printable(f"tracediff: {who}recorded {size} in {shown_as}"), err=True)
        return status

    @property
    def command_words(self) -> list[str]:
        """The words that name it to another of tracediff's processes."""
        return ["--exec", *self.words] if self.is_native else self._as_words()

    def _as_words(self) -> list[str]:
        given = ((key, value) for key, value in self.model.items() if value is not None)
        model = [word for key, value in given for word in (f"--{key}", str(value))]
        return [*model, *(["-m"] if self.is_module else []), *self.words]

    def check(self) -> None:
        from tracediff.capture.programs.launcher import check_script

        misplaced = [f"--{key}" for key, value in self.model.items() if value is not None]
        if self.words and misplaced:
            raise click.UsageError(
                f"{misplaced[0]} is for recording a pretrained model, not a script. Leave out one "
                "of them, or put it after the script's name if it is the script's own option."
            )
        if self.is_native and (self.is_module or not self.words):
            raise click.UsageError("--exec takes a program and its arguments, and no -m.")
        if self.words and not (self.is_module or self.is_native):
            check_script(self.words[0])
        if not self.words and self.model["model"] is None:
            raise click.UsageError("give a SCRIPT, -m MODULE, or --model with --backend.")
        if not self.words and self.model["backend"] is None:
            raise click.UsageError("--model needs --backend: torch, mlx, onnx or llama.cpp.")

    def _loaded(self) -> Callable[["Session"], object]:
        from tracediff.capture.programs import launcher, native, pretrained

        if self.is_native:
            return native.load(self.words)
        if self.words:
            start = launcher.run_module if self.is_module else launcher.run_script
            return lambda _: start(self.words[0], self.words[1:])
        given = {key: value for key, value in self.model.items() if value is not None}
        if given.get("padded") == "none":
            del given["padded"]
        forward = pretrained.load(given.pop("backend"), pretrained.PretrainedRun(**given))
        return lambda _: forward()

"""The `tracediff` command. Each subcommand imports what it needs only when it runs."""

import traceback
from typing import Any

import click

from tracediff.cli.align import align
from tracediff.cli.archive import archive
from tracediff.cli.check import check
from tracediff.cli.compare import compare
from tracediff.cli.doctor import doctor
from tracediff.cli.extract import extract
from tracediff.cli.output import COULD_NOT_TELL, INTERRUPTED, print_error
from tracediff.cli.record import record
from tracediff.cli.replay import replay, replay_pass
from tracediff.cli.show import show
from tracediff.cli.verify import verify
from tracediff.errors import TracediffError
from tracediff.measure.native import engine_in_use
from tracediff.version import VERSION


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TracediffError as error:
            print_error(error)
            ctx.exit(COULD_NOT_TELL)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        # Left alone, these two would end with status 1, which says that the traces differ.
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except Exception:
            traceback.print_exc()
            ctx.exit(COULD_NOT_TELL)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, message=f"tracediff %(version)s ({engine_in_use()})")
def main() -> None:
    """Record two ports of a model, and tell a bug from rounding.

    \b
    Exit status: 0 the traces agree, 1 they differ, 2 could not tell.
    """


for command in (check, record, compare, align, replay, extract, archive, verify, show, doctor):
    main.add_command(command)
main.add_command(replay_pass, "replay-pass")

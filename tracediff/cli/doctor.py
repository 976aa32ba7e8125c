"""`tracediff doctor`."""

import sys

import click

from tracediff.measure.native import engine_in_use
from tracediff.version import VERSION


@click.command()
def doctor() -> None:
    """Record and compare a tiny model on every device. Exit status 1 if any disagrees."""
    import platform

    from tracediff.doctor import outcomes
    from tracediff.report.formats.console import plain, show
    from tracediff.report.formats.terminal import COLOURS

    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    show([plain(f"tracediff {VERSION}; {system}; {engine_in_use()}"), plain("")])
    status = 0
    for outcome in outcomes():
        verdict = plain(f"{outcome.verdict or 'absent':<8}", COLOURS[outcome.verdict])
        show(
            [plain(f"  {outcome.recorder:<8}{outcome.device:<12}") + verdict + plain(outcome.text)]
        )
        status |= outcome.verdict not in (None, "pass")
    sys.exit(status)

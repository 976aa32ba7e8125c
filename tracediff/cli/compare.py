"""`tracediff compare`."""

import json
import sys
from pathlib import Path

import click

from tracediff.cli.output import write_file

_EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 2}


@click.command()
@click.argument("reference", type=Path)
@click.argument("candidate", type=Path)
@click.option("--config", type=Path, metavar="FILE", help="Tolerances and pairing rules, in TOML.")
@click.option("--tol", multiple=True, metavar="STAGE:KEY=VALUE,...", help="Give a tolerance.")
@click.option("--stage", "stages", multiple=True, metavar="STAGE", help="Compare only this stage.")
@click.option(
    "--strict/--no-strict",
    default=None,
    help="Fail if any tensor of the reference has no partner. [only those named by hand]",
)
@click.option("--baseline", type=Path, metavar="TRACE", help="The reference at another precision.")
@click.option("--json", "json_file", type=Path, metavar="FILE", help="Write JSON; - for stdout.")
@click.option("-v", "--verbose", is_flag=True, help="List every tensor.")
def compare(
    reference: Path,
    candidate: Path,
    config: Path | None,
    tol: tuple[str, ...],
    stages: tuple[str, ...],
    strict: bool | None,
    baseline: Path | None,
    json_file: Path | None,
    verbose: bool,
) -> None:
    """Say whether CANDIDATE agrees with REFERENCE, and if not, where it starts to differ."""
    from tracediff.pipeline import judged
    from tracediff.report import layout, terminal
    from tracediff.report.as_json import as_json
    from tracediff.report.findings import Findings

    findings = Findings(judged(reference, candidate, config, tol, stages, strict, baseline))
    if json_file != Path("-"):
        layout.show(terminal.lines(findings, verbose=verbose))
    if json_file:
        write_file(json_file, json.dumps(as_json(findings), indent=1, allow_nan=False) + "\n")
    sys.exit(_EXIT_STATUS[findings.judgement.verdict])

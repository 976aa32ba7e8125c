"""python -m benchmarks.mutants"""

import sys
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import transformers

from benchmarks.mutants.running import DTYPES, Outcome, outcomes
from benchmarks.mutants.subjects import subjects

_COLUMNS = (
    "Unmutated ports that pass | Caught | Undecided | Line named | With a cause | Threshold | "
    "With `--noise`: pass | caught | `check`: pass | caught"
)


@click.command()
@click.argument("globs", nargs=-1)
@click.option("--count", default=10, help="Mutants of each architecture in each library.")
@click.option("--seed", default=2027, help="Seed 0 was used in development.")
@click.option("--tuning", is_flag=True, help="Leave out the held-out architectures.")
def main(globs: tuple[str, ...], count: int, seed: int, tuning: bool) -> None:
    """Mutate the subjects whose names, ARCHITECTURE/LIBRARY, match GLOBS; or all of them."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    found = []
    with TemporaryDirectory() as scratch:
        for subject in subjects(Path(scratch, "checkpoints")):
            is_chosen = any(fnmatchcase(subject.name, glob) for glob in globs or ["*"])
            if is_chosen and not (tuning and subject.is_held_out):
                for outcome in outcomes(subject, Path(scratch), count, seed):
                    found.append(outcome)
                    print(_line(outcome), file=sys.stderr, flush=True)
    print(f"| Mutants | Type | {_COLUMNS} |\n|---|---|{'--:|' * 10}")
    # The lowest threshold that passes every unmutated port: no one threshold could do better.
    limits = {
        dtype: max((x.error for x in found if x.dtype == dtype and not x.mutation), default=0.0)
        for dtype in DTYPES
    }
    groups = {"all": found, "held out": [x for x in found if x.subject.is_held_out]}
    for library in dict.fromkeys(outcome.subject.library for outcome in found):
        groups[library] = [outcome for outcome in found if outcome.subject.library == library]
    for name, group in groups.items():
        for dtype in DTYPES if group else ():
            figures = _figures([x for x in group if x.dtype == dtype], limits[dtype])
            print(f"| {name} | {dtype} | {figures} |")


def _line(outcome: Outcome) -> str:
    first = outcome.first
    lines = [f"{Path(x.file).name}:{x.line}" for x in first.lines.candidate[:3]] if first else []
    mark = "named" if outcome.names_the_line else outcome.verdict
    found = f"{' '.join(lines)} | {first.candidate}: {first.cause}" if first else ""
    mark += f" {outcome.verdict_with_noise} {outcome.verdict_of_check or '-'}"
    return f"{mark:18} {outcome.subject.name} {outcome.dtype} {outcome.mutation or ''} | {found}"


def _figures(group: list[Outcome], limit: float) -> str:
    mutants = [outcome for outcome in group if outcome.mutation]
    ports = [outcome for outcome in group if not outcome.mutation]
    columns = (
        [outcome.verdict == "pass" for outcome in ports],
        [outcome.verdict == "fail" for outcome in mutants],
        [outcome.verdict == "inconclusive" for outcome in mutants],
        [outcome.names_the_line for outcome in mutants],
        [bool(outcome.first and outcome.first.cause) for outcome in mutants],
        [outcome.error > limit for outcome in mutants],
        [outcome.verdict_with_noise == "pass" for outcome in ports],
        [outcome.verdict_with_noise == "fail" for outcome in mutants],
        [outcome.verdict_of_check == "pass" for outcome in ports if outcome.verdict_of_check],
        [outcome.verdict_of_check == "fail" for outcome in mutants if outcome.verdict_of_check],
    )
    return " | ".join(f"{sum(column)} of {len(column)}" if column else "" for column in columns)


if __name__ == "__main__":
    main()

"""python -m benchmarks.faults"""

import shutil
import sys
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import transformers

from benchmarks.faults.running import all_cases, run
from benchmarks.faults.tables import lines, tables


@click.command()
@click.argument("globs", nargs=-1)
@click.option("--tuning", is_flag=True, help="Leave out the held-out cases and the rivals.")
@click.option("--keep", type=Path, help="Keep the traces here, and use those already there.")
def main(globs: tuple[str, ...], tuning: bool, keep: Path | None) -> None:
    """Run the cases whose names, MODEL/FAULT/DTYPE, match GLOBS; or all of them."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    cases = [
        case
        for case in all_cases()
        if any(fnmatchcase(case.name, glob) for glob in globs or ["*"])
        and not (tuning and case.held_out)
    ]
    outcomes = []
    with TemporaryDirectory() as scratch:
        for subject, group in groupby(cases, key=lambda case: case.subject.name):
            for case in group:
                folder = keep or Path(scratch)
                outcomes.append(run(case, folder, keep=bool(keep), rivals=not tuning, sketch=True))
                print(*lines(outcomes[-1]), sep="\n", file=sys.stderr, flush=True)
            shutil.rmtree(Path(scratch, subject), ignore_errors=True)
    print(*tables(outcomes), sep="\n")


if __name__ == "__main__":
    main()

"""python -m benchmarks.ablation"""

import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import click
import numpy as np

from benchmarks.ablation.controls import controls, is_needed
from benchmarks.ablation.harvest import HARVEST
from benchmarks.ablation.parts import Part, all_parts
from benchmarks.ablation.running import Comparison, needed_by
from benchmarks.verdicts.recordings import record_missing
from benchmarks.verdicts.table import read_table


@click.command()
@click.argument("globs", nargs=-1)
@click.option("--also", type=Path, multiple=True, help="Another folder of harvested comparisons.")
@click.option("--controls", "checks", is_flag=True, help="Only try each number on its own control.")
def main(globs: tuple[str, ...], also: tuple[Path, ...], checks: bool) -> None:
    """Print the first case that needs each part whose name matches GLOBS, or each of all."""
    parts = [x for x in all_parts() if any(fnmatchcase(x.name, glob) for glob in globs or "*")]
    if checks:
        sys.exit(not _have_controls(parts))
    for case in _cases(also):
        if not parts:
            return
        with np.errstate(all="ignore"):
            needed = list(needed_by(case, parts))
        for part, (verdict, place) in needed:
            print(part.name, case.name, f"{verdict} {place}".strip(), sep="\t", flush=True)
            parts.remove(part)
    for part in parts:
        print(part.name, "no case needs it", sep="\t")


def _have_controls(parts: Sequence[Part]) -> bool:
    """Whether each number's control needs it. Says so for each."""
    named = controls()
    answers = []
    for part in (part for part in parts if part.name in named):
        answers.append(is_needed(part, named[part.name]))
        print(
            part.name, "needed by" if answers[-1] else "NOT NEEDED by", named[part.name], flush=True
        )
    return all(answers)


def _cases(folders: tuple[Path, ...]) -> Iterator[Comparison]:
    """The quickest first, since a part is tried only until one case needs it."""
    yield from sorted(Comparison.in_folder(HARVEST), key=_size)
    rows = read_table()
    record_missing({row.case for row in rows})
    yield from map(Comparison.of_row, rows)
    for folder in folders:
        yield from Comparison.in_folder(folder)


def _size(case: Comparison) -> tuple[int, str]:
    path = Path(case.candidate)
    files = (file for file in (path, *path.rglob("*")) if file.is_file())
    return sum(file.stat().st_size for file in files), case.name


if __name__ == "__main__":
    main()

"""python -m benchmarks.kernels"""

import os
import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import click

from benchmarks.kernels.mutating import Mutant, mutants_of
from benchmarks.kernels.running import JUDGES, Outcome, outcome_of


@click.command()
@click.argument("globs", nargs=-1)
@click.option("--count", default=11, help="Mutants of each kernel.")
@click.option("--seed", default=0)
@click.option("--jobs", default=2)
@click.option("--verbose", is_flag=True, help="Show each report.")
def main(globs: tuple[str, ...], count: int, seed: int, jobs: int, verbose: bool) -> None:
    """Mutate the kernels whose names, FOLDER/KERNEL, match GLOBS; or all of them."""
    os.environ["TRITON_INTERPRET"] = "1"
    every = sorted(Path(__file__).parent.glob("*/[!_]*.py"))
    paths = [x for x in every if any(fnmatchcase(_name(x), glob) for glob in globs or ["*"])]
    with ThreadPoolExecutor(jobs) as pool:
        each = pool.map(partial(_outcomes, count=count, seed=seed, verbose=verbose), paths)
        found = dict(zip(paths, each, strict=True))
    print("| Kernels | Judge | False alarms | Mutants caught |\n|---|---|--:|--:|")
    for folder in dict.fromkeys(path.parent for path in paths):
        own = [outcomes for path, outcomes in found.items() if path.parent == folder]
        for judge in JUDGES:
            columns = [x[0].fails[judge] for x in own], [y.fails[judge] for x in own for y in x[1:]]
            print(f"| {folder.name} | {judge} |", *(f"{sum(x)} of {len(x)} |" for x in columns))
    seconds = [outcomes[0].seconds for outcomes in found.values()]
    print(f"\nA pass takes {statistics.median(seconds):.1f} s, and at most {max(seconds):.1f} s.")


def _name(path: Path) -> str:
    return f"{path.parent.name}/{path.stem}"


def _outcomes(path: Path, count: int, seed: int, verbose: bool) -> list[Outcome]:
    """That of the kernel as it was written, and then those of its mutants."""
    mutants = list(mutants_of(path.read_text()))
    random.Random(seed).shuffle(mutants)
    found = []
    for mutant in [Mutant("", path.read_text()), *mutants]:
        if outcome := outcome_of(path, mutant):
            found.append(outcome)
            marks = "".join("x" if fails else "." for fails in outcome.fails.values())
            line = f"{marks} {outcome.seconds:5.1f} s  {_name(path)} {mutant.text}"
            print(f"{line}\n{outcome.report}\n" if verbose else line, file=sys.stderr, flush=True)
        if len(found) > count:
            break
    return found


if __name__ == "__main__":
    main()

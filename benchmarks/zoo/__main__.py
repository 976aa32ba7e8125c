"""python -m benchmarks.zoo"""

from pathlib import Path

import click

from benchmarks.zoo import commands
from benchmarks.zoo.architectures import FAMILIES, Architecture, drawn, names_in
from benchmarks.zoo.kinds import KINDS
from benchmarks.zoo.libraries.setup import set_up_libraries
from benchmarks.zoo.results import Results
from benchmarks.zoo.running import Run
from benchmarks.zoo.tables import summary


@click.command(epilog=f"Families: {', '.join(FAMILIES)}.\n\nKinds: {', '.join(KINDS)}.")
@click.option("--seed", default=0, help="It draws the architectures, weights and faults.")
@click.option("--count", default=20, type=click.IntRange(1), help="How many architectures. [20]")
@click.option("--only", multiple=True, metavar="FAMILY:NAME", help="This one, and draw none.")
@click.option("--kinds", metavar="KIND,...", help="Only these kinds of pair.")
@click.option("--jobs", default=1, type=click.IntRange(1), help="Architectures at a time. [1]")
@click.option(
    "-o",
    "--output",
    default="traces/zoo",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where results go. A pair that is there already is not judged again. [traces/zoo]",
)
@click.option("--keep", is_flag=True, help="Keep each case, with its traces and reports, in DIR.")
@click.option("--no-noise", is_flag=True, help="Record no reference with --noise.")
@click.option("--processes", is_flag=True, help="Let tracediff start interpreters, and not fork.")
@click.option("--table", is_flag=True, help="Print the results in DIR, and run nothing.")
def main(
    seed: int,
    count: int,
    only: tuple[str, ...],
    kinds: str | None,
    jobs: int,
    output: Path,
    keep: bool,
    no_noise: bool,
    processes: bool,
    table: bool,
) -> None:
    """Judge correct and faulty pairs of tiny models from transformers, timm and diffusers."""
    results = Results(output)
    if table and not results.pairs():
        raise click.UsageError(f"there are no results in {output}.")
    if not table:
        set_up_libraries()
        run = Run(results, seed, _kinds(kinds), noise=not no_noise, keeps=keep)
        chosen = [_architecture(text) for text in dict.fromkeys(only)]
        commands.warm_up()
        if not processes:
            commands.fork_programs()
        run.take(iter(chosen) if chosen else drawn(seed), len(chosen) or count, jobs)
    print(*summary(results.pairs(), len(results.unbuilt())), sep="\n")


def _kinds(text: str | None) -> list[str]:
    names = text.split(",") if text else list(KINDS)
    if unknown := [name for name in names if name not in KINDS]:
        raise click.UsageError(f"{unknown[0]!r} is not one of the kinds: {', '.join(KINDS)}.")
    return [name for name in KINDS if name in names]


def _architecture(text: str) -> Architecture:
    family, _, name = text.partition(":")
    if family not in FAMILIES:
        raise click.UsageError(f"{family!r} is not one of the families: {', '.join(FAMILIES)}.")
    if name not in names_in(family):
        raise click.UsageError(f"{name!r} is not in {family}: {', '.join(names_in(family))}.")
    return Architecture(family, name)


if __name__ == "__main__":
    main()

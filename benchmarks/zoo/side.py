"""python -m benchmarks.zoo.side CASE_FILE VARIANT [FAULT]"""

from pathlib import Path

import click

from benchmarks.zoo import programs
from benchmarks.zoo.faults import Fault
from benchmarks.zoo.libraries.setup import set_up_libraries


@click.command()
@click.argument("case_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("variant", type=click.Choice(list(programs.VARIANTS)))
@click.argument("fault", type=Fault.parse, required=False)
def main(case_file: Path, variant: str, fault: Fault | None) -> None:
    """Run one side of a pair. A FAULT is CHANGE:MODULE, such as eps:encoder.norm."""
    set_up_libraries()
    programs.run(case_file, programs.VARIANTS[variant], fault)


if __name__ == "__main__":
    main()

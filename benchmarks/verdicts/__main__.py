"""python -m benchmarks.verdicts"""

import sys
from fnmatch import fnmatchcase

import click

from benchmarks.verdicts.recordings import record_missing
from benchmarks.verdicts.table import (
    FULL,
    SKETCH,
    TableRow,
    judged,
    read_table,
    write_table,
)


@click.command()
@click.argument("globs", nargs=-1)
@click.option("--write", is_flag=True, help="Put today's verdicts in the table.")
@click.option("--add", multiple=True, metavar="CASE", help="A case of the fault benchmark.")
@click.option("--sketch", is_flag=True, help="Add the cases with a sketch of their reference.")
def main(globs: tuple[str, ...], write: bool, add: tuple[str, ...], sketch: bool) -> None:
    """Judge the table's cases that match GLOBS, or all. Exit with 1 if a verdict or place moved."""
    added = [TableRow(case, SKETCH if sketch else FULL) for case in add]
    table = {(row.case, row.reference): row for row in (*added, *read_table())}
    chosen = [
        row for row in table.values() if any(fnmatchcase(row.case, x) for x in globs or add or "*")
    ]
    record_missing({row.case for row in chosen})
    changed = 0
    for before in chosen:
        now = table[before.case, before.reference] = judged(before)
        if now.outcome != before.outcome:
            changed += 1
            print(f"- {before}\n+ {now}", flush=True)
    print(f"{changed} of {len(chosen)} verdicts or places changed")
    if write or add:
        write_table(table.values())
    sys.exit(bool(changed) and not (write or add))


if __name__ == "__main__":
    main()

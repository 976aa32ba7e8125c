"""python -m benchmarks.replay"""

import shutil
import sys
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import transformers

from benchmarks.faults.model import FLOAT32, HALF, Case
from benchmarks.faults.running import all_cases, run
from benchmarks.faults.tables import share
from benchmarks.replay.cases import hidden_eps, three_at_once
from benchmarks.replay.running import blamed, can_be_stressed
from tracediff.text import listed


@click.command()
@click.argument("globs", nargs=-1)
@click.option("--keep", type=Path, help="Keep the free runs here, and use those already there.")
def main(globs: tuple[str, ...], keep: Path | None) -> None:
    """Run the cases whose names, MODEL/FAULT/DTYPE, match GLOBS; or all of them."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    culprits = {case.name: modules for case, modules in three_at_once()}
    singles = (case for case in all_cases() if case.dtype not in FLOAT32 or not case.fault)
    cases = [*singles, *hidden_eps(), *(case for case, _ in three_at_once())]
    cases = [case for case in cases if any(fnmatchcase(case.name, g) for g in globs or ["*"])]
    results: dict[str, list[bool]] = {}
    with TemporaryDirectory() as scratch:
        for subject, group in groupby(sorted(cases, key=_subject), key=_subject):
            for case in group:
                for measure, outcome in _score(case, keep or Path(scratch), culprits).items():
                    results.setdefault(measure, []).append(outcome)
            shutil.rmtree(Path(scratch, subject), ignore_errors=True)
    print("| Measure | Result |\n|---|--:|")
    for measure, outcomes in sorted(results.items()):
        print(f"| {measure} | {share(outcomes)} |")


def _score(case: Case, folder: Path, culprits: dict[str, list[str]]) -> dict[str, bool]:
    found: list[str] | None = None
    if case.name in culprits:
        found = blamed(case, folder)
        scores = {
            "Three faults at once: those three blamed": set(found or ()) == set(culprits[case.name])
        }
    elif case.fault is None:
        stress = can_be_stressed(case)
        if (found := blamed(case, folder, stress=stress)) is None:
            return {}
        scores = {f"False alarms{', with --stress' if stress else ''}": bool(found)}
    else:
        is_caught = not run(case, folder, keep=True).passed
        if not is_caught:
            found = blamed(case, folder, stress=can_be_stressed(case))
        kind = "Half-precision" if case.dtype in HALF else "Quantised"
        scores = {f"{kind} faults caught by a free run": is_caught}
        scores[f"{kind} faults caught with replay too"] = is_caught or bool(found)
    print(case.name, *map(int, scores.values()), listed(found or ()), file=sys.stderr, flush=True)
    return scores


def _subject(case: Case) -> str:
    return case.subject.name


if __name__ == "__main__":
    main()

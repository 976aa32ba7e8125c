"""python -m benchmarks.soundness"""

import sys
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import transformers

from benchmarks.soundness.running import pairs, tries
from benchmarks.soundness.spoils import WAYS
from tracediff.judge.model import Verdict


@click.command()
@click.argument("globs", nargs=-1)
@click.option("--tries", "count", default=200, help="For each pair.")
@click.option("--seed", default=0)
def main(globs: tuple[str, ...], count: int, seed: int) -> None:
    """Spoil the pairs whose names match GLOBS; or all of them. Exit with 1 if any spoil passes."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    verdicts: Counter[tuple[str, Verdict]] = Counter()
    with TemporaryDirectory() as scratch:
        for number, case in enumerate(pairs()):
            if any(fnmatchcase(case.name, glob) for glob in globs or ["*"]):
                print(case.name, file=sys.stderr, flush=True)
                for spoiled, verdict in tries(case, Path(scratch), count, 100 * seed + number):
                    verdicts[spoiled.way, verdict] += 1
                    if verdict is Verdict.PASS:
                        print(f"  missed {spoiled}", file=sys.stderr, flush=True)
    print("| Spoil | Fail | Inconclusive | Pass |\n|---|--:|--:|--:|")
    for way in WAYS:
        counts = (verdicts[way, v] for v in (Verdict.FAIL, Verdict.INCONCLUSIVE, Verdict.PASS))
        print(f"| {way} | {' | '.join(map(str, counts))} |")
    sys.exit(any(verdicts[way, Verdict.PASS] for way in WAYS))


if __name__ == "__main__":
    main()

"""python -m benchmarks.alignment [CASE...]"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from benchmarks.alignment.cases import CASES
from benchmarks.alignment.scoring import scores
from benchmarks.alignment.timing import timings
from tracediff.text import listed


def main(cases: list[str]) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print(
        "| Model | Candidate | Counterparts | Paired | Pairs | Wrong |\n|---|---|--:|--:|--:|--:|"
    )
    for case in cases or CASES:
        with TemporaryDirectory() as folder:
            for variant, score in scores(case, Path(folder)).items():
                share = 1 - len(score.missed) / score.counterparts
                figures = f"{score.counterparts} | {share:.1%} | {score.pairs} | {len(score.wrong)}"
                print(f"| {case} | {variant} | {figures} |", flush=True)
                for label, names in (("missed", score.missed), ("wrong", score.wrong)):
                    if names:
                        print(f"  {label}: {listed(names, 8)}", file=sys.stderr)
    if not cases:
        print("\n| Model | Seconds | Seconds, scrambled |\n|---|--:|--:|")
        with TemporaryDirectory() as folder:
            for label, plain, hidden in timings(Path(folder)):
                print(f"| {label} | {plain:.2f} | {hidden:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

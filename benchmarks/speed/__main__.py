"""python -m benchmarks.speed [GROUP...]"""

import argparse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed import (
    comparing,
    folding,
    large_model,
    pairs,
    recording,
    small_tensors,
    starting,
)
from benchmarks.speed.figures import HEADING, Figure
from tracediff.errors import unknown
from tracediff.measure.native import engine_in_use

GROUPS: Mapping[str, Callable[[Path], Iterator[Figure]]] = {
    "pair": pairs.against_peers,
    "layouts": pairs.other_kinds,
    "compare": comparing.against_a_script,
    "memory": comparing.memory,
    "small": small_tensors.against_a_script,
    "index": small_tensors.opening,
    "folded": folding.against_unfolded,
    "record": recording.against_peers,
    "decode": recording.decoding,
    "train": recording.training,
    "jit": recording.jitted_training,
    "weights": large_model.without_weights,
    "large": large_model.main_job,
    "start": starting.against_click,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        epilog="`memory` and `large` need 20 GB of room in TMPDIR.",
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    chosen = parser.parse_args().groups or list(GROUPS)
    for name in set(chosen) - set(GROUPS):
        parser.error(str(unknown("group", name, GROUPS)))
    print(f"{engine_in_use()}\n\n{HEADING}")
    for name in chosen:
        with TemporaryDirectory() as folder:
            for figure in GROUPS[name](Path(folder)):
                print(figure, flush=True)


if __name__ == "__main__":
    main()

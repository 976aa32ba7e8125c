"""Recording SmolLM2 on 512 tokens, each way in a process of its own."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.figures import Figure
from benchmarks.speed.timing import run_python

# Room for a copy of the largest tensor, the embedding, and little else.
_QUEUE_MEGABYTES = 128


def against_peers(folder: Path) -> Iterator[Figure]:
    ways = ("plain", "tracediff", "no-lines", "hooks", "torchlens")
    runs = {way: run_python("-m", "benchmarks.speed.recorded_run", way, folder) for way in ways}
    seconds = {way: float(run.printed.split()[-1]) for way, run in runs.items()}
    ours = seconds["tracediff"]
    for way, name, target in (("hooks", "hooks that `np.save`", 1), ("torchlens", "TorchLens", 4)):
        basis = f"{ours:.2f} and {seconds[way]:.2f} s; {seconds['plain']:.2f} s unrecorded"
        yield Figure(f"Recording SmolLM2, to {name}", seconds[way] / ours, basis, at_least=target)
    bare = seconds["no-lines"]
    basis = f"{ours:.2f} and {bare:.2f} s"
    yield Figure("Time to record SmolLM2, to `--no-lines`", ours / bare, basis, at_most=1.5)
    full, least = (int(runs[way].printed.split()[-2]) / 1e6 for way in ("tracediff", "no-lines"))
    basis = f"{full:.0f} and {least:.0f} MB"
    yield Figure("Size of that trace, to `--no-lines`", full / least, basis, at_most=1.3)
    recorded, plain = runs["tracediff"].megabytes, runs["plain"].megabytes
    yield Figure(
        "Memory of recording, beyond the model's own",
        recorded - plain,
        f"{recorded:.0f} and {plain:.0f} MB",
        at_most=_QUEUE_MEGABYTES,
        unit=" MB",
    )

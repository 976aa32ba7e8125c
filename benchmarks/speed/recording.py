"""What recording costs: a pass of SmolLM2, its decoding, and long training."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.figures import Figure
from benchmarks.speed.timing import run_python

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Room for a copy of the largest tensor, the embedding, and little else.
_QUEUE_MEGABYTES = 128


def against_peers(folder: Path) -> Iterator[Figure]:
    ways = ("plain", "tracediff", "no-lines", "hooks", "torchlens")
    runs = {way: run_python("-m", "benchmarks.speed.recorded_run", way, folder) for way in ways}
    seconds = {way: float(run.printed.split()[-1]) for way, run in runs.items()}
    ours, bare = seconds["tracediff"], seconds["no-lines"]
    for own, peer, work, target in (
        (bare, "hooks", "Recording SmolLM2 with `--no-lines`, to hooks that `np.save`", 1),
        (ours, "torchlens", "Recording SmolLM2, to TorchLens", 3),
    ):
        basis = f"{own:.2f} and {seconds[peer]:.2f} s; {seconds['plain']:.2f} s unrecorded"
        yield Figure(work, seconds[peer] / own, basis, at_least=target)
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


def decoding(folder: Path) -> Iterator[Figure]:
    """Beyond the trace of the prompt alone, whose weights would hide the growth."""
    prompt, few, many = (_bytes_recorded(folder / "trace", tokens) for tokens in (0, 20, 200))
    few, many = few - prompt, many - prompt
    basis = f"{many / 1e6:.0f} and {few / 1e6:.0f} MB, beyond the prompt's {prompt / 1e6:.0f} MB"
    yield Figure("Bytes for 200 generated tokens, to 20", many / few, basis, at_most=10)


def training(folder: Path) -> Iterator[Figure]:
    for name in ("decoder", "classifier"):
        run = run_python("-m", "benchmarks.speed.recorded_training", name, folder / name)
        yield _slowdown(f"a {name}", run.printed, at_most=1.2)


def jitted_training(folder: Path) -> Iterator[Figure]:
    run = run_python("-m", "benchmarks.speed.jitted_training", folder / "trace")
    yield _slowdown("a classifier under `jax.jit`", run.printed)


def _slowdown(model: str, printed: str, at_most: float | None = None) -> Figure:
    recorded, plain = map(float, printed.split()[-2:])
    basis = f"{recorded * 1e3:.1f} and {plain * 1e3:.1f} ms a step"
    work = f"Time to train {model} for 1,000 brief steps, to unrecorded"
    return Figure(work, recorded / plain, basis, at_most=at_most)


def _bytes_recorded(trace: Path, tokens: int) -> int:
    options = ("--model", _MODEL, "--backend", "torch", "--generate", tokens)
    run_python("-m", "tracediff", "record", "-o", trace, *options)
    size = sum(file.stat().st_size for file in trace.rglob("*") if file.is_file())
    shutil.rmtree(trace)
    return size

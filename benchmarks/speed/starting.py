"""How long the command and the package take to start, and what they import."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.figures import Figure
from benchmarks.speed.timing import fastest_runs, run_python

_HEAVY = {"numpy", "zarr", "ml_dtypes", "torch", "mlx", "jax"}
_WAYS = {
    "`tracediff --help`": "from tracediff.cli import main; main(['--help'], standalone_mode=False)",
    "`import tracediff`": "import tracediff",
}


def against_click(_: Path) -> Iterator[Figure]:
    click, *runs = fastest_runs([["-c", code] for code in ("import click", *_WAYS.values())], 15)
    for (name, code), run in zip(_WAYS.items(), runs, strict=True):
        basis = f"{1e3 * run.seconds:.0f} and {1e3 * click.seconds:.0f} ms"
        ratio = run.seconds / click.seconds
        yield Figure(f"Time for {name}, to `import click`", ratio, basis, at_most=2)
        listing = run_python("-c", f"{code}; import sys; print(*sys.modules)").printed
        heavy = sorted(_HEAVY.intersection(listing.splitlines()[-1].split()))
        yield Figure(f"Heavy imports of {name}", len(heavy), ", ".join(heavy), at_most=0)

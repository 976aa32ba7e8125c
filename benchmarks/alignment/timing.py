"""How long aligning takes: on a real model, and as the layers grow tenfold."""

import time
from collections.abc import Iterator
from pathlib import Path

import tracediff
from benchmarks.alignment.scramble import scrambled
from benchmarks.ports import decoders
from tracediff.align.aligner import align
from tracediff.config.settings import Config

_REPEATS = 3
_FEW_LAYERS = 12


def timings(folder: Path) -> Iterator[tuple[str, float, float]]:
    """A label, and the seconds with the names as they are and scrambled."""
    real = decoders.pretrained_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    yield "SmolLM2", *_seconds(real, decoders.prompt_tokens(real, 16), folder)
    for layers in (_FEW_LAYERS, 10 * _FEW_LAYERS):
        checkpoint = decoders.random_checkpoint(folder / f"llama{layers}", "llama", layers=layers)
        yield f"llama, {layers} layers", *_seconds(checkpoint, decoders.random_tokens(), folder)


def _seconds(checkpoint: Path, tokens: list[list[int]], folder: Path) -> tuple[float, float]:
    reference = tracediff.open(decoders.in_torch(checkpoint, tokens).record(folder / "torch"))
    candidate = tracediff.open(decoders.in_mlx(checkpoint, tokens).record(folder / "mlx"))

    def once(names_scrambled: bool) -> float:
        other = scrambled(candidate) if names_scrambled else candidate
        start = time.perf_counter()
        align(reference, other, Config())
        return time.perf_counter() - start

    plain, hidden = (min(once(flag) for _ in range(_REPEATS)) for flag in (False, True))
    return plain, hidden

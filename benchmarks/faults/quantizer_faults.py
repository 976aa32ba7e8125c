"""FP4 quantisers: three correct ones against each other, and faults in the one in NumPy."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.faults.model import ALL, HALF, Case, Fault, Subject, planted
from benchmarks.faults.plants import code
from benchmarks.faults.subjects import in_place
from benchmarks.ports import quantizers
from benchmarks.ports.port import Port

_TIES_AWAY = code("", "codes = scaled.", "codes = (scaled * np.float32(1 + 2**-20)).")
_TRUNCATED = code("", "codes = scaled.", "codes = (scaled.view('u4') & 0xFFC00000).view('f4').")
_NEAREST_SCALE = code("", "np.ceil(", "np.round(")
_LEFT_SWIZZLED = code("", "q.scales.transpose(0, 3, 2, 1, 4)", "q.scales")
_NEVER_SWIZZLED = code(
    "", "tiles.transpose(0, 3, 2, 1, 4)", "tiles.reshape(len(tiles), -1, 32, 4, 4)"
)
_PACKS_HIGH_FIRST = code("", "codes[:, 0::2] | codes[:, 1::2]", "codes[:, 1::2] | codes[:, 0::2]")
_READS_HIGH_FIRST = code("", "q.codes & 15, q.codes >> 4", "q.codes >> 4, q.codes & 15")

_FAULTS = (
    # An input with all of float32's bits holds no tie.
    Fault("ties-away-from-zero", _TIES_AWAY, "logits", "quantize", ["ties"], HALF),
    Fault("truncated", _TRUNCATED, "logits", "quantize", ["quantizer_rounding"]),
    Fault("scales-never-swizzled", _NEVER_SWIZZLED, "logits", "quantize", ["swizzle"]),
    Fault("scales-left-swizzled", _LEFT_SWIZZLED, "logits", "dequantize", ["swizzle"]),
    Fault("nibbles-packed-swapped", _PACKS_HIGH_FIRST, "logits", "quantize", ["nibble_order"]),
    Fault("nibbles-read-swapped", _READS_HIGH_FIRST, "logits", "dequantize", ["nibble_order"]),
)
_SCALE_FAULT = Fault("scale-to-nearest", _NEAREST_SCALE, "logits", "quantize", ["scale_rounding"])


def cases() -> Iterator[Case]:
    for dtype in ALL:
        for format in ("nvfp4", "mxfp4"):
            reference = partial(quantizers.in_torchao, format, dtype)
            in_numpy = _subject(format, dtype, reference, partial(quantizers.in_numpy, format))
            yield Case(in_numpy, dtype)
            faults = [*_FAULTS, _SCALE_FAULT] if format == "mxfp4" else _FAULTS
            yield from (case for case in planted(in_numpy, faults) if case.dtype == dtype)
            in_mlx = partial(quantizers.in_mlx, format)
            yield Case(_subject(format, f"mlx-{dtype}", reference, in_mlx), dtype)
        reference = partial(quantizers.in_torchao, "nvfp4", dtype, outliers=True)
        build = partial(quantizers.in_numpy, "nvfp4", outliers=True)
        heavy_tailed = _subject("nvfp4-outliers", dtype, reference, build)
        yield Case(heavy_tailed, dtype)
        yield from (case for case in planted(heavy_tailed, _FAULTS) if case.dtype == dtype)
        reference = partial(quantizers.in_torchao, "nvfp4", dtype, two_level=True)
        in_mlx = partial(quantizers.in_mlx, "nvfp4", two_level=True)
        yield Case(_subject("nvfp4", f"two-level-{dtype}", reference, in_mlx), dtype)


def _subject(
    format: str, variant: str, reference: Callable[[], Port], build: Callable[[str], Port]
) -> Subject:
    return Subject(format, variant, reference, in_place(build))

"""Record-and-replay differential testing for machine learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracediff.errors import TracediffError
from tracediff.version import VERSION as __version__

if TYPE_CHECKING:
    from tracediff.capture.api import case, log, record, step
    from tracediff.capture.kernel import kernel
    from tracediff.capture.tensors.quantized import Quantized
    from tracediff.kernels.checking import check_kernel
    from tracediff.kernels.sweeping import sweep
    from tracediff.pipeline import assert_close, compare
    from tracediff.replay.extraction import load_call
    from tracediff.trace.opening import open

__all__ = [
    "Quantized",
    "TracediffError",
    "__version__",
    "assert_close",
    "case",
    "check_kernel",
    "compare",
    "kernel",
    "load_call",
    "log",
    "open",
    "record",
    "step",
    "sweep",
]

# Loaded on first use, so that a model which only calls `log` pays nothing for the differ.
_HOMES = {
    "Quantized": "tracediff.capture.tensors.quantized",
    "assert_close": "tracediff.pipeline",
    "case": "tracediff.capture.api",
    "check_kernel": "tracediff.kernels.checking",
    "compare": "tracediff.pipeline",
    "kernel": "tracediff.capture.kernel",
    "load_call": "tracediff.replay.extraction",
    "log": "tracediff.capture.api",
    "open": "tracediff.trace.opening",
    "record": "tracediff.capture.api",
    "step": "tracediff.capture.api",
    "sweep": "tracediff.kernels.sweeping",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tracediff' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__

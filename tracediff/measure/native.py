"""Finds the C extension, which an install without a compiler lacks. It imports no NumPy."""

from importlib import import_module
from types import ModuleType

_INTERFACE = 1


def _load() -> ModuleType | None:
    try:
        module = import_module("tracediff.measure._kernel")
    except ImportError:
        return None
    # An editable install keeps its old build when the source moves on.
    return module if module.INTERFACE == _INTERFACE else None


kernel = _load()
uses_avx2 = kernel is not None and bool(kernel.HAS_AVX2)


def engine_in_use() -> str:
    """How pairs are measured, in words for `--version`."""
    if kernel is None:
        return "NumPy engine; install again with a C compiler for the faster one"
    return "C engine, AVX2" if uses_avx2 else "C engine, portable"

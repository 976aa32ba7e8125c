"""The precision that a pair was computed in, which can be coarser than its own type says."""

from tracediff.align.model import Alignment, Pair
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Entry, Trace

FLOAT32_EPS = dtype_named("float32").eps
_HALF_EPS = dtype_named("float16").eps
_MATMUL_EPS = {"high": _HALF_EPS, "tensorfloat32": _HALF_EPS, "medium": dtype_named("bfloat16").eps}


def stored_eps(pair: Pair) -> float:
    return max(pair.reference.dtype.eps, pair.candidate.dtype.eps)


def underflow(pair: Pair) -> float:
    """The rounding step near zero, where it no longer shrinks with the value."""
    return max(pair.reference.dtype.smallest, pair.candidate.dtype.smallest)


def is_low(eps: float) -> bool:
    return eps > FLOAT32_EPS


class Precisions:
    def __init__(self, alignment: Alignment) -> None:
        self._traces = alignment.reference, alignment.candidate
        self._declared = max(map(declared_eps, self._traces))

    def of(self, pair: Pair) -> float:
        calls = map(_call_eps, self._traces, pair.entries)
        return max(stored_eps(pair), self._declared, *calls)


def declared_eps(trace: Trace) -> float:
    """The precision of float32 products, where a GPU was set to round their operands."""
    facts = trace.environment
    if not any(word in str(facts.get("devices")).lower() for word in ("cuda", "gpu")):
        return 0.0
    convolves = any("conv" in call.type.lower() for call in trace.calls.values())
    if (facts.get("cudnn_allow_tf32") and convolves) or _is_jax_default(trace):
        return _HALF_EPS
    settings = (facts.get(key) for key in ("float32_matmul_precision", "jax_matmul_precision"))
    return max(_MATMUL_EPS.get(str(setting), 0.0) for setting in settings)


def _is_jax_default(trace: Trace) -> bool:
    setting = trace.environment.get("jax_matmul_precision")
    return "jax" in trace.environment and setting in (None, "default")


def _call_eps(trace: Trace, entry: Entry) -> float:
    """An input was made by the caller's code, so the caller's precision counts too."""
    calls = list(trace.lineage(entry.call))[: 2 if entry.role == "input" else 1]
    return max((dtype_named(call.precision).eps for call in calls), default=0.0)

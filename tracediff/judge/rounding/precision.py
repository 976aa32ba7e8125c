"""The precision that a pair was computed in, which can be coarser than its own type says."""

from collections.abc import Iterator
from itertools import islice

from tracediff.align.model import Alignment, Pair
from tracediff.judge.rounding.widening import is_named_result, narrower_type
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Call, Entry, Role, Trace

FLOAT32_EPS = dtype_named("float32").eps
BFLOAT16_EPS = dtype_named("bfloat16").eps
_HALF_EPS = dtype_named("float16").eps
_MATMUL_EPS = {
    **dict.fromkeys(["high", "tensorfloat32"], _HALF_EPS),
    **dict.fromkeys(["medium", "bfloat16"], BFLOAT16_EPS),
}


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
        self._of_calls = [
            {} if is_upcast(trace) else _eps_of_calls(trace) for trace in self._traces
        ]
        self._narrower = [narrower_type(trace) for trace in self._traces]

    def remarks(self) -> Iterator[str]:
        for side, name in zip(("reference", "candidate"), self._narrower, strict=True):
            if name:
                yield f"{side}: its results hold {name} values in a wider type; judged as {name}"

    def of_values(self, pair: Pair) -> float:
        """The precision that a pair's values have, even if they were widened to be saved."""
        sides = zip(self._narrower, pair.entries, strict=True)
        hidden = [dtype_named(name).eps for name, entry in sides if name and is_named_result(entry)]
        return max([stored_eps(pair), *hidden])

    def of(self, pair: Pair) -> float:
        sides = zip(self._traces, self._of_calls, pair.entries, strict=True)
        calls = (
            known.get(call.id, 0.0)
            for trace, known, entry in sides
            for call in _makers(trace, entry)
        )
        return max(self.of_values(pair), self._declared, *calls)


def is_upcast(trace: Trace) -> bool:
    mode = trace.environment.get("replay")
    return isinstance(mode, dict) and bool(mode.get("upcast"))


def declared_eps(trace: Trace) -> float:
    """The precision of float32 products, where an accelerator was set to round their operands."""
    facts, settings = trace.environment, []
    if "cuda" in str(facts.get("devices")):
        settings.append(facts.get("float32_matmul_precision"))
        convolves = any("conv" in call.type.lower() for call in trace.calls.values())
        settings.append("high" if convolves and facts.get("cudnn_allow_tf32") else None)
    if (devices := str(facts.get("jax_devices", ["cpu"])).lower()) != "['cpu']":
        setting = facts.get("jax_default_matmul_precision")
        default = "bfloat16" if "tpu" in devices else "high"
        settings.append(default if setting in (None, "default") else setting)
    return max((_MATMUL_EPS.get(str(setting), 0.0) for setting in settings), default=0.0)


def _makers(trace: Trace, entry: Entry) -> Iterator[Call]:
    """An input was made by the caller's code, so the caller's precision counts too."""
    return islice(trace.lineage(entry.call), 2 if entry.role is Role.INPUT else 1)


def _eps_of_calls(trace: Trace) -> dict[int, float]:
    """A module may cast for a kernel and cast back, so a kernel's precision is its caller's too."""
    eps = {call.id: dtype_named(call.precision).eps for call in trace.calls.values()}
    for call in reversed(list(trace.calls.values())):
        if call.is_kernel and call.parent is not None:
            eps[call.parent] = max(eps[call.parent], eps[call.id])
    return eps

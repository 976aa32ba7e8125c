"""Causes in a weight that a port has worked out for itself."""

import numpy as np

from tracediff.align.model import weight_key
from tracediff.align.side import Side, owner_key
from tracediff.align.weights.folding import Norm
from tracediff.explain.context import Cause, FaultContext, relative_error
from tracediff.explain.detectors.arithmetic import fitted_factor
from tracediff.measure.floats import finite_floats
from tracediff.trace.stages import Stage

_SAME_EPS = 0.05


def folded_eps(context: FaultContext) -> Cause | None:
    """A norm folds into the layer before it as a factor of gain / sqrt(variance + eps)."""
    if context.entry.stage is not Stage.PARAMETERS or context.values[0].ndim < 2:
        return None
    ref, cand = context.values
    factors = fitted_factor(ref, cand, tuple(range(1, ref.ndim)))
    if not context.is_explained_by(factors * ref):
        return None
    layer = owner_key(weight_key(context.entry))
    norm = Norm.after(Side(context.judgement.alignment.reference), layer)
    if norm is None or norm.weights["var"].shape != ref.shape[:1]:
        return None
    implied = (norm.read("weight", 1.0) / factors.ravel()) ** 2 - norm.read("var")
    eps = float(np.median(implied))
    is_one_value = np.median(np.abs(implied - eps)) <= _SAME_EPS * abs(eps - norm.eps)
    if not (is_one_value and abs(eps - norm.eps) > _SAME_EPS * norm.eps):
        return None
    evidence = f"{norm.module[1]} is folded in with an eps of {max(eps, 0):.2g}, not {norm.eps:.2g}"
    return Cause("eps", "a different eps in a folded normalisation", evidence)


def other_table(context: FaultContext) -> Cause | None:
    """One side may load a fixed table, such as of positions, that the other computes."""
    ref, cand = ([e for e in side if e.shape[1:]] for side in context.lone_weights)
    for a, b in ((a, b) for a in ref for b in cand if a.size == b.size):
        error = relative_error(finite_floats(a.read()), finite_floats(b.read()).reshape(a.shape))
        if a.shape[-1] == b.shape[-1] and context.allowed < error < 1.2:
            evidence = f"the candidate's {b.name} is the reference's {a.name}, off by {error:.1e}"
            return Cause(
                "weights", "a fixed table, such as of positions, has other values", evidence
            )
    return None

"""Other ways to reach a verdict. They are given tracediff's pairing, layouts and masks for free."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tracediff.judge.model import Judgement, Ruling
from tracediff.judge.quantized.formats import is_quantized, part_name
from tracediff.report.figures.sensitivity import brief_steps
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_RESULTS = (Stage.LOGITS, Stage.LOSS, Stage.UPDATES)


def final_error(judgement: Judgement) -> float:
    """The largest relative L2 error of the final results: logits, loss, and all the weights."""
    errors = [0.0]
    for stage in _RESULTS:
        rulings = [ruling for ruling in _final(judgement) if ruling.entry.stage is stage]
        measured = [ruling.measurement for ruling in rulings]
        if any(m.unequal_non_finite for m in measured):
            return float("inf")
        error = sum(m.error_size**2 * m.elements for m in measured)
        size = sum(m.reference_size**2 * m.elements for m in measured)
        errors.append((error / size) ** 0.5 if size else 0.0)
    return max(errors)


def _allclose(judgement: Judgement) -> bool:
    return all(np.allclose(b, a, rtol=1e-5, atol=1e-5) for a, b, _ in _arrays(judgement))


def _every_tensor_within(judgement: Judgement) -> bool:
    measured = [ruling.measurement for ruling in judgement.rulings]
    return all(m.relative_error < 2e-2 and not m.unequal_non_finite for m in measured)


def _assert_close(judgement: Judgement) -> bool:
    """With the default tolerances of the candidate's type."""
    try:
        for a, b, dtype in _arrays(judgement):
            torch.testing.assert_close(*(torch.tensor(x).to(getattr(torch, dtype)) for x in (b, a)))
    except AssertionError:
        return False
    return True


def _polygraphy(judgement: Judgement) -> bool:
    from polygraphy.comparator import IterationResult, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    G_LOGGER.colors = False
    arrays = list(_arrays(judgement))
    results = [IterationResult({str(n): x[side] for n, x in enumerate(arrays)}) for side in (1, 0)]
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL), np.errstate(all="ignore"):
        return all(map(bool, SimpleCompareFunc()(*results).values()))


RIVALS: Mapping[str, Callable[[Judgement], bool]] = {
    "`np.allclose` at 1e-5, final results": _allclose,
    "Relative L2 under 2e-2, every tensor": _every_tensor_within,
    "`torch.testing.assert_close`, final results": _assert_close,
    "Polygraphy's defaults, final results": _polygraphy,
}


def _final(judgement: Judgement) -> Sequence[Ruling]:
    """Of each kind of result, the last step that has it. Quantised ones are taken decoded."""
    whole = (ruling for ruling in judgement.rulings if not part_name(ruling.pair))
    results = [r for r in whole if r.entry.stage in _RESULTS and r.pair.is_measurable]
    # The weights after a long training have drifted, and would only raise a rival's threshold.
    brief = brief_steps(judgement)
    results = [r for r in results if r.entry.stage is Stage.LOSS or r.entry.step not in brief]
    results = [ruling for ruling in results if ruling.entry.role is not Role.SETTING]
    last = {ruling.entry.stage: ruling.entry.step for ruling in results}
    return [ruling for ruling in results if ruling.entry.step == last[ruling.entry.stage]]


def _arrays(judgement: Judgement) -> Iterator[tuple[Any, Any, str]]:
    for pair in (ruling.pair for ruling in _final(judgement)):
        keep = True if pair.keep is None else pair.keep
        views = pair.reference, pair.candidate
        a, b = (np.where(keep, view.read().astype(np.float32), np.float32(0)) for view in views)
        dtype = "float32" if is_quantized(pair) else pair.candidate.entry.dtype
        yield np.ascontiguousarray(a), np.ascontiguousarray(b), dtype

"""Causes that show in the two short lists of operations that lead to the first wrong value."""

import math
from collections.abc import Iterable, Sequence

from tracediff.align.model import PairKind
from tracediff.explain.context import Cause, FaultContext
from tracediff.explain.wording import check_text
from tracediff.judge.model import Quantity
from tracediff.text import listed
from tracediff.trace.operation_names import CALL, MOVES
from tracediff.trace.operations import Operation

_LONGEST_LIST = 6
_INTERCHANGEABLE = ({"add", "sub", "mul", "div"}, {"sum", "mean", "max", "min"}, {"sin", "cos"})
"""No port writes one of these for another, as it may write `addmm` for `linear`."""


def sampling(context: FaultContext) -> Cause | None:
    if context.ruling.pair.kind is not PairKind.CHOSEN_TOKENS:
        return None
    evidence = "the logits agree, there is no near tie, and any random draws were the same"
    return Cause("sampling", "the code that chooses a token from the logits", evidence)


def inner_value(context: FaultContext) -> Cause | None:
    """The tensor itself shows only rounding, so no pattern in it means anything."""
    if (inner := context.ruling.inner) is None:
        return None
    ref, cand = (operation.scalars for operation in inner)
    if context.ruling.check.quantity is Quantity.SCORES:
        text = "the scores that the softmax is given: their positions or their scale"
        return other_operations(context) or Cause("softmax", text, check_text(context.ruling.check))
    keys = [key for key in {**ref, **cand} if ref.get(key) != cand.get(key)]
    new, old = (
        listed(f"{k}=" * (not k.isdigit()) + str(side.get(k, "its default")) for k in keys)
        for side in (cand, ref)
    )
    return Cause(
        "argument", f"{inner[1].name} is given {new}, not {old}", check_text(context.ruling.check)
    )


def other_operations(context: FaultContext) -> Cause | None:
    ref, cand = ([x for x in side if x.name not in MOVES] for side in _lists(context))
    if max(len(ref), len(cand)) > _LONGEST_LIST:
        return None
    a, b = (dict.fromkeys(operation.name for operation in side) for side in (ref, cand))
    lacking, added = [name for name in a if name not in b], [name for name in b if name not in a]
    evidence = f"from values that agree, the reference runs {_names(ref)}, and the candidate "
    evidence += _names(cand)
    if {*lacking, *added} & {CALL, "stack", "concatenate"}:
        return None
    if not (lacking or added):
        text = next(filter(None, map(_other_argument, ref, cand)), None)
        return Cause("argument", text, evidence) if text else None
    if not (lacking and added):
        short = context.region[bool(lacking)]
        if short and {*lacking, *added} <= {operation.name for operation in short.verified}:
            return None  # That side may well run them, to no effect.
        verb = "lacks" if lacking else "adds"
        return Cause("operation", f"the candidate {verb} {listed(lacking or added)}", evidence)
    if len(lacking) == len(added) == 1 and any({*lacking, *added} <= s for s in _INTERCHANGEABLE):
        return Cause("operation", f"{added[0]} in place of {lacking[0]}", evidence)
    return None


def _lists(context: FaultContext) -> tuple[list[Operation], list[Operation]]:
    """What leads to the candidate's first wrong value, and to its counterpart."""
    ref, cand = context.region
    if not (ref and cand and ref.operations and cand.operations):
        return [], []
    front = next(iter(cand.fronts))
    counterpart = cand.counterparts.get(front, ref.operations[-1])
    if front.name in MOVES:  # It only shows what its operand is, which nothing here matches.
        return [], []
    return ref.leading_to(counterpart), cand.leading_to(front)


def _names(operations: Sequence[Operation]) -> str:
    return ", ".join(map(_with_numbers, operations)) or "nothing"


def _with_numbers(operation: Operation) -> str:
    numbers = ", ".join(f"{number:.6g}" for number in operation.numbers.values())
    return f"{operation.name}({numbers})" if numbers else operation.name


def _other_argument(ref: Operation, cand: Operation) -> str | None:
    """Frameworks name and order their arguments differently, and leave defaults out."""
    if ref.name != cand.name:
        return None
    a, b = _numbers(ref), _numbers(cand)
    only = [_without(a, b.values()), _without(b, a.values())]
    if len(only[0]) != 1 or len(only[1]) != 1:
        return None
    [(_, old)], [(key, new)] = only[0].items(), only[1].items()
    name = "" if key.isdigit() else f"{key}="
    return f"{cand.name} is given {name}{new:.6g}, not {old:.6g}"


def _numbers(operation: Operation) -> dict[str, float]:
    """Whole numbers are mostly axes, which differ with the layout, unless they are operands."""
    is_arithmetic = operation.name in ("add", "sub", "mul", "div", "pow")
    kinds = (int, float) if is_arithmetic else (float,)
    scalars = operation.scalars.items()
    return {k: v for k, v in scalars if isinstance(v, int | float) and type(v) in kinds}


def _without(numbers: dict[str, float], others: Iterable[float]) -> dict[str, float]:
    others = list(others)
    return {
        key: x
        for key, x in numbers.items()
        if not any(math.isclose(x, y, rel_tol=1e-6) for y in others)
    }

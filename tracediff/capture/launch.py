"""What is known of a kernel's launch, besides its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

GRID = "grid"
_INNER_FUNCTIONS = ("func", "fn")
"""Where NKI, functools.partial and Triton keep the function that they launch."""


@dataclass(frozen=True, eq=False)
class Launch:
    """What is recorded about a kernel's call, besides its tensors."""

    name: str
    function: Any
    """The callable whose signature names the arguments."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """How it was launched, such as its grid."""


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", None) or getattr(innermost(function), "__name__", None)
    return cast(str, name or type(function).__name__).strip("<>")


def innermost(function: Any) -> Any:
    """The plain function inside launchers and autotuners."""
    for name in _INNER_FUNCTIONS:
        if callable(inner := getattr(function, name, None)) or hasattr(inner, "fn"):
            return innermost(inner) if inner is not function else function
    return function

"""What the user asked to have recorded."""

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracediff.capture.rounding import Rounding
from tracediff.errors import TracediffError
from tracediff.text import selects, several
from tracediff.trace.stages import Stage

if TYPE_CHECKING:
    from tracediff.capture.injector import Injector

_FIRST_STEPS = (range(3),)


@dataclass(frozen=True)
class Options:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    stages: frozenset[Stage] = frozenset(Stage)
    depth: int | None = None
    full_steps: tuple[range, ...] = _FIRST_STEPS
    activation_grads: bool = False
    no_dropout: bool = False
    lines: bool = True
    sketch_weights: bool = False
    injector: "Callable[..., Injector] | None" = None
    """Given the session, makes this a replay. Compilers are then off, to have values at hand."""
    briefs: bool = True
    """Whether a step that is not kept in full still keeps its models' inputs and results."""
    upcast: bool = False
    """Whether the program is kept from narrowing values to half precision."""
    upcasts_setup: bool = True
    """Whether that holds from its start, and not only from its first call of a model."""
    rounding: Rounding | None = None
    """Makes this a perturbed run."""
    skews_clocks: bool = False

    @classmethod
    def parse(
        cls,
        include: Iterable[str],
        exclude: Iterable[str],
        stages: Iterable[str],
        depth: int | None,
        steps: str | Iterable[int] | None,
        activation_grads: bool,
        no_dropout: bool,
        no_lines: bool = False,
        sketch_weights: bool = False,
    ) -> "Options":
        if not (depth is None or (isinstance(depth, int) and depth >= 0)):
            raise TracediffError(f"a depth of {depth!r} is impossible. Give 0 for the model alone.")
        if isinstance(steps, Iterable) and not isinstance(steps, str):
            steps = ",".join(map(str, steps))
        return cls(
            include=several(include),
            exclude=several(exclude),
            stages=frozenset(map(Stage.parse, several(stages))) or frozenset(Stage),
            depth=depth,
            full_steps=_FIRST_STEPS if steps is None else _parse_steps(str(steps)),
            activation_grads=activation_grads,
            no_dropout=no_dropout,
            lines=not no_lines,
            sketch_weights=sketch_weights,
        )

    @property
    def leaves_out_modules(self) -> bool:
        return bool(self.include or self.exclude) or self.depth is not None

    @property
    def is_narrowed(self) -> bool:
        return self.leaves_out_modules or self.chooses_steps or len(self.stages) < len(Stage)

    def keeps_path(self, path: str) -> bool:
        is_included = not self.include or any(selects(glob, path) for glob in self.include)
        return is_included and not any(selects(glob, path) for glob in self.exclude)

    def keeps_depth(self, depth: int) -> bool:
        return self.depth is None or depth <= self.depth

    @property
    def chooses_steps(self) -> bool:
        return self.full_steps is not _FIRST_STEPS

    def keeps_step(self, step: int) -> bool:
        return any(step in steps for steps in self.full_steps)


def _parse_steps(text: str) -> tuple[range, ...]:
    if text.strip().lower() == "all":
        return (range(sys.maxsize),)
    ranges = []
    for part in text.replace(" ", "").split(","):
        if part.isdecimal():
            ranges.append(range(int(part), int(part) + 1))
        elif (span := re.fullmatch(r"(\d*):(\d*)", part)) and (
            steps := range(int(span[1] or 0), int(span[2] or sys.maxsize))
        ):
            ranges.append(steps)
        else:
            raise TracediffError(
                f"cannot read {part!r} in the steps {text!r}. Give `all`, or numbers and ranges "
                "such as `0:5,100`; a range stops before its end."
            )
    return tuple(ranges)

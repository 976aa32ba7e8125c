"""What the user asked to have replayed."""

from dataclasses import dataclass

from tracediff.errors import TracediffError


@dataclass(frozen=True)
class Mode:
    weights: bool = False
    isolate: bool = False
    upcast: bool = False
    stress: bool = False

    def __post_init__(self) -> None:
        if self.stress and not self.isolate:
            raise TracediffError("--stress varies each module's own input, so it needs --isolate.")

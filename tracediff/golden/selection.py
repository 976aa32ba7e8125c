"""Which of a trace's tensors an archive keeps."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from tracediff.capture.options import Options
from tracediff.errors import TracediffError
from tracediff.text import counted, listed
from tracediff.trace.model import Entry, Trace
from tracediff.trace.stages import Stage


@dataclass(frozen=True)
class Selection:
    """With no stages, all of them; with no patterns, every module."""

    stages: tuple[Stage, ...] = ()
    include: tuple[str, ...] = ()

    @classmethod
    def parse(cls, stages: Iterable[str], include: Iterable[str]) -> "Selection":
        chosen = set(map(Stage.parse, stages))
        if Stage.UPDATES in chosen and Stage.PARAMETERS not in chosen:
            raise TracediffError(
                "an update is judged by how far it moves a parameter, so alone it would let "
                "faults pass. Add --stage parameters."
            )
        return cls(tuple(s for s in Stage if s in chosen), tuple(sorted(set(include))))

    def entries_of(self, trace: Trace) -> list[Entry]:
        """Every stage and every pattern must select something, or a typing error would hide."""
        staged = [entry for entry in trace if not self.stages or entry.stage in self.stages]
        patterns = Options(include=self.include)
        # As in a recording, the model's own inputs and results belong to every part of it.
        kept = [entry for entry in staged if not entry.path or patterns.keeps_path(entry.path)]
        paths = dict.fromkeys(entry.path for entry in staged if entry.path)
        for pattern in self.include:
            if not any(map(Options(include=(pattern,)).keeps_path, paths)):
                raise TracediffError(
                    f"no tensor of {trace.path} is selected by --include {pattern}. "
                    f"The paths in the chosen stages are: {listed(paths) or 'none'}."
                )
        for stage in self.stages:
            if not any(entry.stage is stage for entry in kept):
                raise TracediffError(
                    f"no tensor of {trace.path} is selected by --stage {stage}. "
                    "See `tracediff show` for its stages."
                )
        return kept

    def note(self, kept: int, total: int) -> str:
        words = [word for stage in self.stages for word in ("--stage", stage)]
        words += [word for pattern in self.include for word in ("--include", pattern)]
        return f"filtered to {kept:,} of {counted(total, 'tensor')} by {shlex.join(words)}"

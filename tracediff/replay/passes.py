"""A replay is one or two dry runs, from which the pairing is learnt, and then the real run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tracediff.capture.options import Options
from tracediff.capture.programs.own_rank import own_rank_info
from tracediff.capture.rounding import Rounding
from tracediff.config.settings import load_config
from tracediff.errors import TracediffError
from tracediff.judge.noise.precision import coarsest_eps, is_low
from tracediff.pipeline import aligned
from tracediff.replay.feeds import Feed
from tracediff.replay.injector import PlannedInjector
from tracediff.replay.inputs import Key
from tracediff.replay.mode import Mode
from tracediff.replay.plan import Plan
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role, Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.operations import Graph
from tracediff.trace.sketch import sketch_of
from tracediff.trace.stages import Stage

ONE_PROCESS_ONLY = (
    "and a replay feeds only one process. Use `tracediff record`, or run on a single device."
)


@dataclass(frozen=True)
class Pass:
    """One run of the candidate's program. It can be sent to another process."""

    reference: str | Path
    output: Path
    mode: Mode
    config: Path | None = None
    shown_as: Path | None = None
    """Where the trace will be moved to, if it is not to stay in `output`."""
    dry_run: Path | None = None
    """The earlier run whose pairing this one is fed by."""
    other_inputs: tuple[str, ...] = ()
    is_dry: bool = False
    recorded: Options | None = None
    """How the reference was recorded, if this is a run of the reference's own program."""
    rounding: Rounding | None = None
    shaken: Mapping[Key, Feed] = field(default_factory=dict)
    """Other values for some of the weights."""

    def plan(self) -> Plan:
        assert self.dry_run is not None
        alignment = aligned(self.reference, self.dry_run, load_config(self.config))
        return Plan(alignment, self.mode, self.shaken)

    def options(self) -> Options:
        """Records what the reference recorded."""
        injector = (
            partial(PlannedInjector, self.plan(), self.other_inputs) if self.dry_run else None
        )
        options = self.recorded or self._like_reference()
        return replace(
            options,
            # Later steps are not fed, so they are kept only if they can be expected to agree.
            briefs=self.recorded is not None or (self.mode.upcast and not self.other_inputs),
            injector=injector,
            upcast=self.mode.upcast and not self.is_dry,
            upcasts_setup=self.mode.upcast and not _narrows_its_data(open_trace(self.reference)),
            rounding=self.rounding,
        )

    def _like_reference(self) -> Options:
        trace = open_trace(self.reference)
        steps = sorted({call.step for call in trace.calls.values() if not call.brief})
        return Options(
            full_steps=tuple(range(step, step + 1) for step in steps),
            # After an upcast, only the operations show what still ran in half precision.
            lines=(bool(trace.operation_blocks) or self.mode.upcast) and not self.is_dry,
            activation_grads=trace.has_activation_gradients,
            no_dropout=bool(trace.environment.get("no_dropout")),
        )


def _narrows_its_data(reference: Trace) -> bool:
    """Whether a float32 program has operations in half precision, which it then means to have."""
    eps = (dtype_named(operation.dtype).eps for operation in Graph(reference))
    return not is_low(coarsest_eps(reference)) and any(map(is_low, eps))


def replay(
    final: Pass,
    run_dry: Callable[[Pass], None],
    perform: Callable[[Pass], None],
    scratch: Path | None = None,
) -> None:
    """The dry runs' traces go in `scratch`, or among the temporary files.

    If `final` already names a recording of the program, that serves as the first.
    """
    mode = final.mode
    with TemporaryDirectory(prefix="tracediff-", dir=scratch) as folder:
        first, second = Path(folder, "first"), Path(folder, "second")
        if final.dry_run is None:
            run_dry(replace(final, output=first, is_dry=True))
            final = replace(final, dry_run=first)
        plan = final.plan()
        final = replace(final, other_inputs=plan.other_inputs)
        # Activations pair by their values too, so those must come from the same inputs.
        if (mode.isolate or mode.upcast) and not plan.was_given_the_same:
            run_dry(replace(final, output=second, mode=Mode(weights=mode.weights), is_dry=True))
            final = replace(final, dry_run=second)
        perform(final)


def check(final: Pass) -> None:
    if not (reference := open_trace(final.reference)).calls:
        raise TracediffError(
            f"{reference.path} holds no module calls, so there is nothing to replay. "
            "Record the reference with `tracediff record`."
        )
    mode = final.mode
    feeds_more = mode.weights or mode.isolate or mode.upcast
    for entry in (entry for entry in reference if entry.role is not Role.RESULT):
        if (sketch := sketch_of(entry)) and (feeds_more or entry.stage is Stage.INPUTS):
            raise sketch.refusal()
    if reference.ranks > 1 or own_rank_info().ranks > 1:
        what = reference.path if reference.ranks > 1 else "this run"
        raise TracediffError(f"{what} has several ranks, {ONE_PROCESS_ONLY}")
    source, output = Path(final.reference).resolve(), final.output.resolve()
    if output.is_relative_to(source) or source.is_relative_to(output):
        raise TracediffError(
            f"replaying into {final.output} would write to the reference. Choose another path."
        )

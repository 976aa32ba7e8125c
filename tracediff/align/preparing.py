"""Brings two traces into like terms before anything is paired.

Shards are joined, plain functions become models or go, and what only one side could have recorded
is left out.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tracediff.align.model_ends import with_end_of
from tracediff.align.ranks.assembly import assembled
from tracediff.align.sampling import Sampler
from tracediff.align.side import Side
from tracediff.align.updates import with_sampled_updates
from tracediff.config.settings import Config
from tracediff.config.tolerances import name_matches
from tracediff.grouping import grouped
from tracediff.measure.values import in_like_summaries
from tracediff.measure.view import View
from tracediff.trace.model import WRAPPER, Descends, Entry, Role, Trace
from tracediff.trace.old_formats import in_common_format
from tracediff.trace.operation_names import MOVES
from tracediff.trace.stages import Stage

_EXPORTED_SHARE = 0.5
"""A model with this share of its weights in a graph is the one that was exported."""
_Ends = dict[tuple[str, Role], set[object]]


def prepared(reference: Trace, candidate: Trace, config: Config) -> tuple[Trace, Trace]:
    """The two traces as the aligner pairs them."""
    ref, cand = assembled(reference, candidate, config)
    for step in (_without_strays, _unwrapped, _without_unasked_gradients):
        ref, cand = step(ref, cand), step(cand, ref)
    ref, cand = in_common_format(ref, _without_originals(ref, cand))
    ref, cand = _with_like_summaries(_recorded_by_both(ref, cand), _recorded_by_both(cand, ref))
    for step in (_without_false_caches, with_end_of):
        ref, cand = step(ref, cand), step(cand, ref)
    ref, cand = with_sampled_updates(ref, cand)
    return _restaged(ref, config), _restaged(cand, config)


def _restaged(trace: Trace, config: Config) -> Trace:
    """With the named tensors in the stages that the config gives them."""

    def restaged(entry: Entry) -> Entry:
        stages = (stage for pattern, stage in config.stages.items() if name_matches(entry, pattern))
        return entry.replace(stage=next(stages, entry.stage)) if entry.role is Role.NAMED else entry

    return replace(trace, entries=list(map(restaged, trace))) if config.stages else trace


def _recorded_by_both(trace: Trace, other: Trace) -> Trace:
    """Without the brief runs and the results, if the other side recorded none of their kind."""
    full_steps = {call.step for call in other.calls.values()}
    lost = {
        call.id
        for call in (() if other.keeps_briefs else trace.calls.values())
        if call.brief and call.step not in full_steps
    }

    def is_lost(entry: Entry) -> bool:
        if entry.role is Role.RESULT:
            has_both = trace.operation_blocks and other.operation_blocks
            return entry.descends is Descends.NO or not has_both
        return entry.call in lost and entry.role is not Role.NAMED

    if not (lost or any(map(is_lost, trace))):
        return trace
    note = "its later steps were compared by their loss alone, since the other side kept no more"
    return replace(
        trace,
        entries=[e.replace(call=None) if e.call in lost else e for e in trace if not is_lost(e)],
        calls={id: call for id, call in trace.calls.items() if id not in lost},
        notes=[*trace.notes, note] if lost else trace.notes,
    )


def _without_unasked_gradients(trace: Trace, other: Trace) -> Trace:
    """The trace without its weights' gradients, if on either side all of those are absent.

    That side is taken to differentiate only by its inputs. A training is left as it is.
    """

    def is_of_weight(entry: Entry) -> bool:
        return entry.role is Role.GRADIENT and bool(entry.root)

    if any(
        side.optimizer_runs or (side.entries[-1:] and side.entries[-1].step)
        for side in (trace, other)
    ):
        return trace
    own = ([entry for entry in side if is_of_weight(entry)] for side in (trace, other))
    if not any(gradients and all(entry.absent for entry in gradients) for gradients in own):
        return trace
    return replace(trace, entries=[entry for entry in trace if not is_of_weight(entry)])


def _without_false_caches(trace: Trace, other: Trace) -> Trace:
    """The trace with an exported graph's supposed caches turned into ordinary outputs.

    Only if the graph takes no cache, and the other model returns as many outputs with no cache.
    """
    if not trace.runs_graphs:
        return trace
    own, others = (
        [side.tensors_of(c, Role.OUTPUT) for c in side.calls.values() if c.parent is None]
        for side in (trace, other)
    )
    counts = {len(outputs) for outputs in others if not any(e.cached for e in outputs)}
    false = {e for outputs in own if len(outputs) in counts for e in outputs if e.cached}
    if not false or any(e.cached and e.role is Role.INPUT for e in _at_roots(trace)):
        return trace
    entries = [e.replace(cached=False, stage=Stage.LOGITS) if e in false else e for e in trace]
    return replace(trace, entries=entries)


def _with_like_summaries(*traces: Trace) -> tuple[Trace, Trace]:
    """Where one side kept a summary of a run's input or output, the other's becomes one too."""
    sides = [grouped(_at_roots(trace), lambda entry: (entry.step, entry.role)) for trace in traces]
    replaced: dict[Entry, Entry] = {}
    for moment in sides[0].keys() & sides[1].keys():
        replaced |= in_like_summaries(sides[0][moment], sides[1][moment])
    reference, candidate = (
        replace(trace, entries=[replaced.get(e, e) for e in trace]) if replaced else trace
        for trace in traces
    )
    return reference, candidate


def _at_roots(trace: Trace) -> Iterator[Entry]:
    for entry in trace:
        is_boundary = entry.role in (Role.INPUT, Role.OUTPUT) and entry.call is not None
        if is_boundary and trace.calls[entry.call or 0].parent is None:
            yield entry


def _without_strays(trace: Trace, other: Trace) -> Trace:
    """The trace without its plain functions' calls, where those cannot be the model.

    They are dropped if it also has a model with parameters, or the other side calls only kernels.
    """
    functions = {call.id: call.root for call in trace.calls.values() if call.is_function}
    if not functions:
        return trace
    modules = {call.root for call in trace.calls.values() if not call.is_function}
    has_model = any(entry.role is Role.PARAMETER and entry.root in modules for entry in trace)
    if not (has_model or all(call.is_kernel for call in other.calls.values())):
        return trace
    roots = set(functions.values()) - modules if has_model else set()
    return replace(
        trace,
        entries=[e for e in trace if e.call not in functions and e.root not in roots],
        calls={id: call for id, call in trace.calls.items() if id not in functions},
    )


def _unwrapped(trace: Trace, other: Trace) -> Trace:
    """The trace with each wrapper function's input and output either adopted or dropped.

    They replace the inner function's where `_is_of_model` takes the wrapper for part of the model.
    """
    outer = {(e.call, e.role): e for e in trace if e.slot == WRAPPER and e.call is not None}
    if not outer:
        return trace
    side = Side(replace(trace, entries=[entry for entry in trace if entry.slot != WRAPPER]))
    is_model: dict[Role, bool] = {}
    changed: dict[Entry, Entry] = {}
    for (call, role), wrapper in outer.items():
        if call is None or (inner := side.main_tensor(trace.calls[call], role)) is None:
            continue
        if role not in is_model:
            is_model[role] = _is_of_model(wrapper, inner, Side(other))
        if is_model[role]:
            kept = {key: getattr(inner, key) for key in ("id", "name", "slot", "stage", "optional")}
            changed[inner] = wrapper.replace(**kept)
    return replace(trace, entries=[changed.get(entry, entry) for entry in side.trace])


def _is_of_model(wrapper: Entry, inner: Entry, other: Side) -> bool:
    if any((entry.slot, entry.role) == (WRAPPER, wrapper.role) for entry in other.trace):
        return True
    runs = other.roots(inner.step)
    if not runs or (partner := other.main_tensor(runs[0], wrapper.role)) is None:
        return True
    sampler = Sampler()
    outside, inside = (sampler.nearest(View(partner), View(entry)) for entry in (wrapper, inner))
    if outside < inside or wrapper.role is Role.INPUT:
        return outside < inside
    # What the function adds to the right output is a fault, unless the other script goes on too.
    results = (e for e in other.trace if e.role is Role.RESULT and e.size > 1)
    goes_on = any(x and x.name not in MOVES for x in map(other.graph.maker, results))
    return not (goes_on or any(entry.stage is Stage.LOSS for entry in other.trace))


def _without_originals(reference: Trace, candidate: Trace) -> Trace:
    """The candidate without the model that its script exports and, as a check, runs as well.

    That is the reference's own model, so pairing with it would pass whatever the export computes.
    """
    graphs = _graph_roots(candidate)
    if not graphs or _graph_roots(reference):
        return candidate
    sizes = _weight_sizes(candidate)
    exported = sum((sizes[root] for root in graphs & sizes.keys()), Counter[int]())
    runs = {call.root for call in candidate.calls.values()} - graphs
    originals = {
        root
        for root in runs & sizes.keys()
        if sum((sizes[root] & exported).elements()) > _EXPORTED_SHARE * sum(sizes[root].elements())
    }
    if len(sizes.keys() | graphs) > len(_weight_sizes(reference)):
        ends = _ends(candidate)
        originals |= {
            x for x in runs & sizes.keys() if any(_have_same_ends(ends, x, g) for g in graphs)
        }
    if not originals:
        return candidate
    notes = (f"left out the run of {root}, which a graph was exported from" for root in originals)
    return replace(
        candidate,
        entries=[entry for entry in candidate if entry.root not in originals],
        calls={id: call for id, call in candidate.calls.items() if call.root not in originals},
        notes=[*candidate.notes, *sorted(notes)],
    )


def _ends(trace: Trace) -> _Ends:
    """For each model, the bits of its inputs and the shapes of its outputs."""
    ends: _Ends = defaultdict(set)
    for call in (call for call in trace.calls.values() if call.parent is None):
        ends[call.root, Role.INPUT] |= {x.checksum for x in trace.tensors_of(call, Role.INPUT)}
        ends[call.root, Role.OUTPUT] |= {x.shape for x in trace.tensors_of(call, Role.OUTPUT)}
    return ends


def _have_same_ends(ends: _Ends, root: str, graph: str) -> bool:
    """For an export whose weights are beyond recognition, as a recurrent layer's are."""
    return all(ends[root, role] & ends[graph, role] for role in (Role.INPUT, Role.OUTPUT))


def _graph_roots(trace: Trace) -> set[str]:
    return {call.root for call in trace.calls.values() if call.is_graph and call.parent is None}


def _weight_sizes(trace: Trace) -> dict[str, Counter[int]]:
    """An export transposes and folds its weights, but keeps their sizes."""
    sizes: dict[str, Counter[int]] = {}
    for entry in trace:
        if entry.role is Role.PARAMETER and not (entry.step or entry.occurrence):
            sizes.setdefault(entry.root, Counter())[entry.size] += 1
    return sizes

"""A plain function counts as a model only in a program that has no other, and against a model."""

from dataclasses import replace

from tracediff.trace.model import Role, Trace


def without_stray_functions(reference: Trace, candidate: Trace) -> tuple[Trace, Trace]:
    return _without(reference, candidate), _without(candidate, reference)


def _without(trace: Trace, other: Trace) -> Trace:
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

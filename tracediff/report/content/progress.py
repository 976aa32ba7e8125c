"""Says how far a port has got, if it is unfinished or has crashed."""

from tracediff.judge.frontier import Frontier
from tracediff.text import counted, listed
from tracediff.trace.model import Call, Role, Trace


def name_of(call: Call) -> str:
    return call.path or call.root


def how_far(frontier: Frontier) -> str:
    through = f"agrees through {name_of(frontier.done)}; " if frontier.done else ""
    return f"{through}{frontier.ported:,} of {counted(frontier.modules, 'module')} ported"


def what_is_next(frontier: Frontier, reference: Trace) -> str:
    """The reference's call, with its shapes."""
    call = frontier.next
    takes, gives = (_shapes(reference, call, role) for role in (Role.INPUT, Role.OUTPUT))
    return f"{name_of(call)} ({call.type}), which takes {takes} and gives {gives}"


def _shapes(trace: Trace, call: Call, role: Role) -> str:
    tensors = [entry for entry in trace.tensors_of(call, role) if not entry.cached]
    named = (f"{x.slot} {list(x.fingerprint_of or x.shape)}".lstrip() for x in tensors)
    return listed(named, 6) or "nothing that was recorded"

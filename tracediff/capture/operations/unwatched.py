"""Finds the results that code made where no operation is watched, and that variables still hold.

That is in NumPy, in plain Python, and in a compiled function around the model. The way from a
model's call to a variable is read from the program's source.
"""

import ast
import linecache
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tracediff.capture.calls.scopes import SCRIPT, Scope
from tracediff.capture.operations.node import Position

_CONVERSIONS = {
    *("numpy", "cpu", "detach", "float", "double", "to", "astype", "array", "asarray"),
    *("item", "tolist"),
}
_CHANCE = re.compile("rand|rng")
_METERS = re.compile("^(time|now)$|perf_counter|monotonic|timeit|memory|elapsed")
_CHOICES = re.compile("argm|argsort|top_?k|equal|accura|round")


@dataclass(frozen=True)
class _Made:
    lines: tuple[int, ...]
    """Where it is assigned."""
    is_computed: bool
    """Whether it is more than an output, converted."""
    may_count: bool


@dataclass(frozen=True)
class Variable:
    name: str
    value: Any
    lines: Sequence[Position]
    may_count: bool
    """Whether choices were made on the way to it, as for an accuracy."""


def unwatched_results(
    scopes: Iterable[Scope], calls: Collection[tuple[str, int]], may_be_one: Callable[[Any], bool]
) -> Iterator[Variable]:
    """`calls` are the lines that ran a model."""
    for file, function, variables in scopes:
        lines = {line for own, line in calls if own == file}
        values = {name: value for name, value in variables.items() if lines and may_be_one(value)}
        last = _last_values(file, lines, variables.keys() - values.keys()) if values else {}
        for name, made in last.get(function, {}).items():
            if name in values and made.is_computed:
                yield Variable(name, values[name], [(file, n) for n in made.lines], made.may_count)


def _last_values(
    file: str, calls: Collection[int], others: Collection[str]
) -> Mapping[str, Mapping[str, _Made]]:
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # It was edited since, or is a notebook's cell.
        return {}
    functions: dict[str, _Made] = {}
    found, metered = {}, _metered(module)
    scopes = {x.name: x.body for x in ast.walk(module) if isinstance(x, ast.FunctionDef)}
    # Twice, since a function may call one that is defined after it or inside it.
    for name, body in (*scopes.items(), *scopes.items(), (SCRIPT, module.body)):
        flow = _Flow(calls, functions, others, metered)
        flow.follow(body)
        found[name] = {key: made for key, made in flow.made.items() if key not in flow.used}
        functions |= {name: flow.returned} if flow.returned else {}
    return found


def _metered(module: ast.Module) -> set[str]:
    """The variables and functions that come of a clock or the like, such as tokens a second."""
    flows: list[tuple[set[str], ast.AST]] = []
    for node in ast.walk(module):
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                flows += zip(map(_variables, targets), values, strict=False)
            case ast.Assign(targets=targets, value=value):
                flows.append((_variables(*targets), value))
            case ast.AugAssign(target=target) | ast.AnnAssign(target=target):
                flows.append((_variables(target), node))
            case ast.Call(ast.Attribute(ast.Name(name), "append")):
                flows.append(({name}, node))
            case ast.FunctionDef(name):
                flows += [({name}, x) for x in ast.walk(node) if isinstance(x, ast.Return)]
    found: set[str] = set()
    while fresh := [own for own, source in flows if own - found and _is_metered(source, found)]:
        found.update(*fresh)
    return found


def _is_metered(tree: ast.AST, known: Collection[str]) -> bool:
    return _mentions(tree, _METERS) or not _variables(tree).isdisjoint(known)


class _Flow:
    """Which variables of one function descend from a model's output, statement by statement."""

    def __init__(
        self,
        calls: Collection[int],
        functions: Mapping[str, _Made],
        others: Collection[str],
        metered: Collection[str],
    ) -> None:
        """`others` are variables that hold no result, and so stand in for none."""
        self.made: dict[str, _Made] = dict(functions)
        self.used: set[str] = set()
        self.returned: _Made | None = None
        self._calls, self._others, self._metered = calls, others, metered

    def follow(self, statements: Sequence[ast.AST], *, is_branch: bool = False) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets):
                    self._assign(targets, statement, may_keep=is_branch)
                case ast.AugAssign(target=target) | ast.AnnAssign(target=target, value=ast.expr()):
                    self._assign([target], statement, may_keep=is_branch)
                case ast.Expr(ast.Call(ast.Attribute(ast.Name() as name, "append" | "extend"))):
                    self._assign([name], statement, may_keep=True)
                case ast.Return():
                    self.returned = self._value_of(statement) or self.returned
                case ast.For() | ast.While() | ast.If() | ast.With() | ast.Try():
                    for part in ("body", "orelse", "finalbody"):
                        self.follow(getattr(statement, part, ()), is_branch=part == "orelse")

    def _assign(self, targets: Sequence[ast.AST], statement: ast.stmt, *, may_keep: bool) -> None:
        names, made = _variables(*targets), self._value_of(statement)
        if made and made.is_computed and not names.issubset(self._others):
            self.used |= _variables(statement) & self.made.keys()
        self.used -= names
        for name in names:
            is_updated = may_keep or name in _variables(getattr(statement, "value", statement))
            before = self.made.pop(name, None)
            if made and before and (is_updated or isinstance(statement, ast.AugAssign)):
                self.made[name] = replace(made, lines=(*made.lines, *before.lines))
            elif kept := made or (before if may_keep else None):
                self.made[name] = kept

    def _value_of(self, statement: ast.stmt) -> _Made | None:
        nodes = list(ast.walk(statement))
        is_target = isinstance(statement, ast.Assign)
        read = _variables(getattr(statement, "value", statement) if is_target else statement)
        sources = [self.made[name] for name in sorted(read & self.made.keys())]
        runs = any(statement.lineno <= line <= (statement.end_lineno or 0) for line in self._calls)
        is_unrepeatable = _mentions(statement, _CHANCE) or _is_metered(statement, self._metered)
        if is_unrepeatable or not (sources or runs):
            return None
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        work = [f for f in called if _word(f) not in (*_CONVERSIONS, "append", *self.made)]
        computes = len(work) > runs or any(isinstance(x, ast.BinOp | ast.AugAssign) for x in nodes)
        earlier = [line for source in sources if source.is_computed for line in source.lines]
        lines = dict.fromkeys([statement.lineno, *earlier])
        chooses = _mentions(statement, _CHOICES) or any(isinstance(x, ast.Compare) for x in nodes)
        may_count = chooses or any(source.may_count for source in sources)
        return _Made(tuple(lines), computes or bool(earlier), may_count)


def _mentions(tree: ast.AST, words: re.Pattern[str]) -> bool:
    return any(words.search(_word(node)) for node in ast.walk(tree))


def _word(node: ast.AST) -> str:
    return str(getattr(node, "id", "") or getattr(node, "attr", ""))


def _variables(*trees: ast.AST) -> set[str]:
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}

"""Changes one expression of installed code, for as long as a `with` block lasts."""

import ast
import copy
import gc
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

OMISSIONS = ("drop a call", "drop a term")
_SIMPLE = ast.Assign | ast.AugAssign | ast.Return
_OTHER_OPERATOR = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}


@dataclass(frozen=True)
class Mutation:
    code: CodeType
    statement: ast.stmt
    old: ast.expr
    new: ast.expr
    way: str

    @property
    def lines(self) -> list[int]:
        """Where its statement starts. For omitted code, the next use counts too."""
        names = _names(self.statement, ast.Store)
        later = (
            statement
            for statement in ast.walk(_tree(self.code.co_filename))
            if isinstance(statement, _SIMPLE) and statement.lineno > self.statement.lineno
            if statement.lineno in {line for *_, line in self.code.co_lines()}
        )
        uses = [s.lineno for s in later if names & _names(s, ast.Load)]
        return [self.statement.lineno, *sorted(uses)[: self.way in OMISSIONS]]

    def __str__(self) -> str:
        place = f"{Path(self.code.co_filename).name}:{self.old.lineno}"
        return f"{place} {ast.unparse(self.old)[:60]} -> {ast.unparse(self.new)[:60]}"

    @contextmanager
    def applied(self) -> Iterator[None]:
        functions = [x for x in gc.get_referrers(self.code) if isinstance(x, FunctionType)]
        tree = copy.deepcopy(_tree(self.code.co_filename), {id(self.old): self.new})
        module = compile(ast.fix_missing_locations(tree), self.code.co_filename, "exec")
        mutant = next(code for code in _codes_in(module) if _key(code) == _key(self.code))
        try:
            for function in functions:
                function.__code__ = mutant
            yield
        finally:
            for function in functions:
                function.__code__ = self.code


def mutations_in(run: Callable[[], object], files: Collection[str]) -> list[Mutation]:
    """Every change to a statement that `run` executes in a function of these files."""
    executed: dict[tuple[str, int], CodeType] = {}

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename not in files or frame.f_code.co_name.startswith("<"):
            return None
        if event == "line":
            executed[frame.f_code.co_filename, frame.f_lineno or 0] = frame.f_code
        return trace

    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(None)
    return [
        Mutation(code, statement, old, ast.copy_location(new, old), way)
        for file in sorted(files)
        for statement in ast.walk(_tree(file))
        if isinstance(statement, _SIMPLE) and statement.value
        if (code := executed.get((file, statement.lineno)))
        for old, new, way in changes(statement.value)
    ]


def changes(value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr, str]]:
    """Each node of an expression that can be changed, what it becomes, and the kind of change."""
    yield value, ast.BinOp(value, ast.Mult(), ast.Constant(1.02)), "scale by 2%"
    for node in ast.walk(value):
        if isinstance(node, ast.BinOp):
            yield from ((node, copy.copy(side), "drop a term") for side in (node.left, node.right))
            if other := _OTHER_OPERATOR.get(type(node.op)):
                yield node, ast.BinOp(node.left, other(), node.right), "change an operator"
        elif isinstance(node, ast.Call):
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            yield from ((node, copy.copy(x), "drop a call") for x in [*node.args[:1], *receiver])
            yield from ((node, call, "change an argument") for call in _other_arguments(node))
        elif isinstance(node, ast.Constant) and isinstance(x := node.value, int | float):
            changed = not x if isinstance(x, bool) else x + 1 if isinstance(x, int) else 2 * x
            yield node, ast.Constant(changed), "change a constant"


def _other_arguments(call: ast.Call) -> Iterator[ast.Call]:
    for n in range(len(call.args) - 1):
        swapped = [*call.args[:n], call.args[n + 1], call.args[n], *call.args[n + 2 :]]
        yield ast.Call(call.func, swapped, call.keywords)
    for keyword in call.keywords:
        yield ast.Call(call.func, call.args, [k for k in call.keywords if k is not keyword])


def _names(statement: ast.stmt, use: type) -> set[str]:
    return {x.id for x in ast.walk(statement) if isinstance(x, ast.Name) and isinstance(x.ctx, use)}


@cache
def _tree(file: str) -> ast.Module:
    return ast.parse(Path(file).read_text())


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _codes_in(constant) if isinstance(constant, CodeType) else ()


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_qualname, code.co_firstlineno

"""Changes one expression in the source of a kernel's file."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.mutants.mutations import changes

_NOT_THE_KERNEL = ("reference", "example", "draw")
_OTHER_COMPARISON = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


@dataclass(frozen=True)
class Mutant:
    text: str
    """What was changed. It is empty for the kernel as it was written."""
    source: str


def mutants_of(source: str) -> Iterator[Mutant]:
    tree = ast.parse(source)
    kernel = (x for x in tree.body if isinstance(x, ast.FunctionDef | ast.ClassDef))
    for definition in (x for x in kernel if x.name not in _NOT_THE_KERNEL):
        for value in _expressions(definition):
            for old, new in [*(change[:2] for change in changes(value)), *_off_by_one(value)]:
                text = f"line {old.lineno}: {ast.unparse(old)[:60]} -> {ast.unparse(new)[:60]}"
                yield Mutant(text, ast.unparse(copy.deepcopy(tree, {id(old): new})))


def _expressions(definition: ast.stmt) -> Iterator[ast.expr]:
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Return | ast.Expr) and node.value:
            yield node.value
        elif isinstance(node, ast.For):
            yield node.iter


def _off_by_one(value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(value):
        if isinstance(node, ast.Compare) and (other := _OTHER_COMPARISON.get(type(node.ops[0]))):
            yield node, ast.Compare(node.left, [other(), *node.ops[1:]], node.comparators)

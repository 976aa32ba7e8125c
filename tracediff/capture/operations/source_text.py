"""The text of a program's statements, for a machine that lacks its source.

Any string or comment may hold a secret, so only common words and the code around them are kept.
"""

import ast
import linecache
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracediff.text import clipped
from tracediff.trace.free_text import is_safe
from tracediff.trace.model import BLANK

_LONGEST = 240
_COMMENT = re.compile(rb"#.*")


@dataclass(frozen=True)
class _Statement:
    node: ast.stmt
    owner: ast.AST | None
    """The class around it."""
    function: ast.AST | None


class SourceFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lines = [line.encode(errors="replace") for line in linecache.getlines(path)]

    def text(self, line: int) -> str:
        """The statement at a line, on one line; of an `if` or a loop, its head."""
        if (statement := self._at(line)) is None:
            return ""
        node = statement.node
        parts = [x for x in _head(node) if getattr(x, "lineno", 0) >= node.lineno]
        is_compound = hasattr(node, "body") or isinstance(node, ast.Match)
        end = max(map(_end, parts if is_compound else [node]), default=_start(node))
        rows = self._lines[node.lineno - 1 : end[0]]

        def offset(place: tuple[int, int]) -> int:
            return sum(map(len, rows[: place[0] - node.lineno])) + place[1]

        # Another statement may share the first line or the last, with strings of its own.
        code = b"".join(rows)[: offset(end)]
        for literal in sorted(filter(_is_text, parts), key=_start, reverse=True):
            code = (
                code[: offset(_start(literal))]
                + _shown(literal).encode()
                + code[offset(_end(literal)) :]
            )
        plain = _COMMENT.sub(b"", code[node.col_offset :]).decode(errors="replace")
        return clipped(re.sub(r"(?<=[(\[]) |,? (?=[)\]])", "", " ".join(plain.split())), _LONGEST)

    def definitions(self, line: int) -> list[int]:
        """The lines that assign what a statement reads: attributes, then variables, then layers."""
        if (statement := self._at(line)) is None:
            return []
        head = list(_head(statement.node))
        called = [node.func for node in head if isinstance(node, ast.Call)]
        read = [node for node in head if _name(node) and isinstance(node.ctx, ast.Load)]
        read.sort(key=lambda node: (node in called, isinstance(node, ast.Name)))
        found = []
        for node in read:
            lines = self._assignments.get((_scope(statement, node), _name(node)), [])
            found += [n for n in lines if n < line or not isinstance(node, ast.Name)][-1:]
        return list(dict.fromkeys(found))

    def start(self, line: int) -> int:
        """The first line of the statement at a line."""
        statement = self._at(line)
        return statement.node.lineno if statement else line

    def _at(self, line: int) -> _Statement | None:
        place = bisect_right(self._statements, line, key=lambda statement: statement.node.lineno)
        before = self._statements[place - 1] if place else None
        return before if before and line <= (before.node.end_lineno or 0) else None

    @cached_property
    def _statements(self) -> list[_Statement]:
        module = parsed(self._path)
        return sorted(_statements_in(module, None, None), key=lambda found: _start(found.node))

    @cached_property
    def _assignments(self) -> dict[tuple[ast.AST | None, str], list[int]]:
        found: dict[tuple[ast.AST | None, str], list[int]] = {}
        for statement in (s for s in self._statements if isinstance(s.node, ast.Assign)):
            for node in _head(statement.node):
                if _name(node) and isinstance(node.ctx, ast.Store):
                    found.setdefault((_scope(statement, node), _name(node)), []).append(node.lineno)
        return found


def parsed(path: str) -> ast.Module:
    """Empty if the file was edited since it was run, or is a notebook's cell."""
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _statements_in(
    node: ast.AST, owner: ast.AST | None, function: ast.AST | None
) -> Iterator[_Statement]:
    owner = node if isinstance(node, ast.ClassDef) else owner
    function = node if isinstance(node, ast.FunctionDef) else function
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield _Statement(child, owner, function)
        yield from () if isinstance(child, ast.expr) else _statements_in(child, owner, function)


def _head(node: ast.AST) -> Iterator[Any]:
    """The nodes of a statement, without those of its body or inside its strings."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | ast.excepthandler | ast.match_case):
            yield child
            yield from () if _is_text(child) else _head(child)


def _is_text(node: ast.AST) -> bool:
    is_constant = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    return is_constant or type(node).__name__ in ("JoinedStr", "TemplateStr")


def _shown(literal: ast.AST) -> str:
    text = getattr(literal, "value", None)
    return f'"{text}"' if isinstance(text, str) and is_safe(text) else BLANK


def _name(node: ast.AST) -> str:
    """Of a variable, or of an attribute of `self`."""
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _scope(statement: _Statement, name: ast.AST) -> ast.AST | None:
    return statement.function if isinstance(name, ast.Name) else statement.owner


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset

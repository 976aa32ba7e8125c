"""Reads from a module's source which expressions flow into each of its variables.

The reading ignores the order of statements, and so errs towards a flow.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

Variable = tuple[int, str]
"""The first line of its function, which is 0 for the script, and its name."""

_SCRIPT, _METHODS = 0, -1
_METADATA = {"shape", "ndim", "dtype", "device", "config"}
_CHOICES = {"argmax", "argmin", "argsort", "argpartition", "topk", "top_k", "round", "equal"}
_GENERATORS = {"default_rng", "RandomState", "Random"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


@dataclass(frozen=True, eq=False)
class Flow:
    """An expression whose value goes into a variable, or out of the program."""

    value: ast.AST
    statement: ast.stmt
    functions: tuple[int, ...]
    """Those around it, innermost first."""
    in_loop: bool = False
    replaces: bool = False
    """Whether the variable surely loses what it held."""
    is_argument: bool = False
    is_returned: bool = False

    @cached_property
    def calls(self) -> list[ast.Call]:
        """The outermost first."""
        return [node for node in ast.walk(self.value) if isinstance(node, ast.Call)]

    @cached_property
    def calling_lines(self) -> set[int]:
        return {line for call in self.calls for line in _lines(call)}

    @cached_property
    def reads_gradient(self) -> bool:
        return any(getattr(node, "attr", "") == "grad" for node in ast.walk(self.value))

    @cached_property
    def chooses(self) -> bool:
        compares = any(isinstance(node, ast.Compare) for node in ast.walk(self.value))
        return compares or any(_last_word(call) in _CHOICES for call in self.calls)

    def only_arguments(self) -> "Flow":
        """The same with only what its outermost calls are given."""
        return replace(self, value=_together(_arguments(self.value)))


class Flows:
    """What flows into each variable of a module."""

    def __init__(self, module: ast.Module, first_line: int) -> None:
        self.into: dict[Variable, list[Flow]] = defaultdict(list)
        self._first_line = first_line
        self._imports = dict(_imports(module))
        self._definitions = {x.name: x for x in ast.walk(module) if isinstance(x, _FUNCTIONS)}
        self._locals: dict[int, Collection[str]] = {}
        self._classes: dict[int, int] = {}
        self._statements: list[Flow] = []
        self._reads: dict[Flow, list[Variable]] = {}
        self._follow(module.body, (), in_loop=False, is_sure=True)

    def reads(self, flow: Flow) -> list[Variable]:
        if flow not in self._reads:
            nodes = list(_read_in(flow.value))
            inner = {x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
            inner |= {x.arg for x in nodes if isinstance(x, ast.arg)}
            names = (x.id for x in nodes if isinstance(x, ast.Name) and x.id not in inner)
            methods = ((_METHODS, x.attr) for x in nodes if isinstance(x, ast.Attribute))
            found = [*(self._variable(name, flow.functions) for name in names), *methods]
            self._reads[flow] = [variable for variable in found if variable in self.into]
        return self._reads[flow]

    def statements_at(self, line: int) -> list[Flow]:
        """The innermost statement at a line and, if that is a `with`, those of its block."""
        around = (x for x in self._statements if x.statement.lineno <= line)
        own = [flow for flow in around if line <= (flow.statement.end_lineno or 0)][-1:]
        if own and isinstance(own[0].statement, ast.With):
            return [x for x in self._statements if x.statement.lineno in _lines(own[0].statement)]
        return own

    def called_at(self, line: int) -> Iterator[Variable]:
        """The variables that a line calls, as `model` in `model(x)`."""
        for flow in self.statements_at(line)[:1]:
            for call in flow.calls:
                if isinstance(call.func, ast.Name) and call.func.id not in self._definitions:
                    yield self._variable(call.func.id, flow.functions)

    def calls(self, flow: Flow) -> list[str]:
        """The imported functions that it calls. An object's method counts as what made it."""
        found = []
        for call in flow.calls:
            makers = self.into.get(self._variable(_root(call.func), flow.functions), ())
            for function in (call.func, *(x.value for x in makers if x.replaces)):
                is_generator = function is not call.func and _last_word(function) in _GENERATORS
                if (function is call.func or is_generator) and _root(function) in self._imports:
                    found.append(self._path_of(function))
        return found

    def _path_of(self, node: ast.AST) -> str:
        words = [x.attr for x in _chain(node) if isinstance(x, ast.Attribute)]
        return ".".join([self._imports[_root(node)], *reversed(words)])

    def _variable(self, name: str, functions: Sequence[int]) -> Variable:
        """All the methods of a class share their `self`."""
        owner = next((n for n in functions if name in self._locals[n]), _SCRIPT)
        return (self._classes.get(owner, owner) if name == "self" else owner), name

    def _follow(
        self, body: Sequence[ast.stmt], functions: tuple[int, ...], *, in_loop: bool, is_sure: bool
    ) -> None:
        recorded = (x for own in body for x in _same_function(own) if isinstance(x, ast.With))
        if block := next((x for x in recorded if self._is_recorded_block(x)), None):
            definitions = [x for x in body if isinstance(x, (*_FUNCTIONS, ast.ClassDef))]
            body, in_loop = [*definitions, *block.body], False
        for statement in body:
            if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
                self._define(statement, functions)
                continue
            head = _together(x for x in ast.iter_child_nodes(statement) if not _is_block(x))
            flow = Flow(head, statement, functions, in_loop)
            self._statements.append(flow)
            self._bind_all(flow, is_sure=is_sure)
            is_loop = isinstance(statement, ast.For | ast.While)
            stays_sure = is_loop or (is_sure and not isinstance(statement, ast.If))
            self._follow(
                list(_block(statement)), functions, in_loop=in_loop or is_loop, is_sure=stays_sure
            )
            if isinstance(statement, ast.For):
                self._bind_changed_items(statement, functions)

    def _bind_changed_items(self, loop: ast.For, functions: tuple[int, ...]) -> None:
        """To change an item in a loop over a container is to change the container."""
        is_zip = isinstance(loop.iter, ast.Call) and _last_word(loop.iter) == "zip"
        containers = _together(getattr(loop.iter, "args", ())) if is_zip else loop.iter
        for item, container in _unpacked(loop.target, containers):
            flows = self.into.get(self._variable(_root(item), functions), ())
            changes = [
                x for x in flows if x.statement.lineno in _lines(loop)[1:] and not x.replaces
            ]
            if changes and _root(container) and _root(container) not in self._imports:
                self.into[self._variable(_root(container), functions)] += changes

    def _is_recorded_block(self, node: ast.With) -> bool:
        return node.lineno <= self._first_line < node.body[0].lineno

    def _define(self, node: ast.stmt, functions: tuple[int, ...]) -> None:
        if isinstance(node, ast.ClassDef):
            methods = (x for x in node.body if isinstance(x, _FUNCTIONS))
            self._classes |= {_first_line(method): node.lineno for method in methods}
        else:
            own = list(_same_function(node))
            names = {x.id for x in own if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
            shared = {n for x in own if isinstance(x, ast.Global | ast.Nonlocal) for n in x.names}
            arguments = {x.arg for x in own if isinstance(x, ast.arg)}
            functions = (_first_line(node), *functions)
            self._locals[functions[0]] = (names | arguments) - shared
        self._follow(getattr(node, "body", ()), functions, in_loop=False, is_sure=True)

    def _bind_all(self, whole: Flow, *, is_sure: bool) -> None:
        def bind(target: ast.AST, value: ast.AST, *, replaces: bool, is_loop: bool = False) -> None:
            for own, source in _unpacked(target, value):
                is_whole = replaces and is_sure and isinstance(own, ast.Name)
                flow = replace(whole, value=source, replaces=is_whole)
                flow = replace(flow, in_loop=whole.in_loop or is_loop)
                if _root(own) and _root(own) not in self._imports:
                    self.into[self._variable(_root(own), whole.functions)].append(flow)

        match whole.statement:
            case ast.Assign(targets, value):
                for target in targets:
                    bind(target, value, replaces=True)
                    if not isinstance(target, ast.Name | ast.Tuple):  # What picks the place.
                        bind(target, _loaded(target), replaces=False)
            case ast.AnnAssign(target, _, ast.expr() as value):
                bind(target, value, replaces=True)
            case ast.AugAssign(target, _, value):
                bind(target, _together([value, _loaded(target)]), replaces=False)
            case ast.For(target, values):
                bind(target, values, replaces=False, is_loop=True)
            case ast.Expr(ast.Call(ast.Attribute(owner)) as call):
                changed = call.args[0] if _root(owner) in self._imports and call.args else owner
                bind(changed, call, replaces=False)
            case ast.Expr(ast.Call(ast.Name(name), [first, *_]) as call) if (
                name in self._definitions
            ):
                bind(first, call, replaces=False)
            case ast.Return(ast.expr() as value) | ast.Expr(ast.Yield(ast.expr() as value)):
                self._bind_returned(replace(whole, value=value, is_returned=True))
        for node in ast.walk(whole.value):
            if isinstance(node, ast.NamedExpr):
                bind(node.target, node.value, replaces=True)
            elif isinstance(node, ast.Call):
                self._bind_arguments(node, whole)

    def _bind_returned(self, flow: Flow) -> None:
        for name, definition in self._definitions.items():
            if (line := _first_line(definition)) in flow.functions[:1]:
                self.into[_METHODS if line in self._classes else _SCRIPT, name].append(flow)

    def _bind_arguments(self, call: ast.Call, whole: Flow) -> None:
        if (function := self._definitions.get(_last_word(call))) is None:
            return
        names = [x.arg for x in (*function.args.posonlyargs, *function.args.args)]
        given = list(zip([name for name in names if name != "self"], call.args, strict=False))
        given += [(keyword.arg, keyword.value) for keyword in call.keywords if keyword.arg]
        if rest := function.args.vararg:
            given += [(rest.arg, value) for value in call.args]
        for name, value in given:
            flow = replace(whole, value=value, in_loop=False, is_argument=True)
            self.into[_first_line(function), name].append(flow)


def _imports(module: ast.Module) -> Iterator[tuple[str, str]]:
    """Each imported name, with the dotted path of what it stands for."""
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom):
            yield from ((x.asname or x.name, f"{node.module}.{x.name}") for x in node.names)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)


def _last_word(node: ast.AST) -> str:
    """The name of the function or method that a node calls. Empty if it is no call."""
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "attr", "") or getattr(function, "id", ""))


def _read_in(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression whose values go into it. A tensor's shape is not its value."""
    if not (isinstance(node, ast.Attribute) and node.attr in _METADATA):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _read_in(child)


def _loaded(target: ast.AST) -> ast.AST:
    """The indices in the target of an assignment."""
    return _together(x.slice for x in _chain(target) if isinstance(x, ast.Subscript))


def _unpacked(target: ast.AST, value: ast.AST) -> Iterable[tuple[ast.AST, ast.AST]]:
    """Each single target, with as little of the value as is known to go into it."""
    if not isinstance(target, ast.Tuple | ast.List):
        return [(target, value)]
    fits = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
    values = value.elts if isinstance(value, ast.Tuple) and fits else [value] * len(target.elts)
    return [pair for both in zip(target.elts, values, strict=True) for pair in _unpacked(*both)]


def _chain(node: ast.AST) -> Iterator[ast.AST]:
    """`a.b[c]()`, then `a.b[c]`, and so on down to `a`."""
    yield node
    if isinstance(node, ast.Call):
        yield from _chain(node.func)
    elif isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        yield from _chain(node.value)


def _root(node: ast.AST) -> str:
    return str(getattr([*_chain(node)][-1], "id", ""))


def _is_block(node: ast.AST) -> bool:
    return isinstance(node, ast.stmt | ast.excepthandler | ast.match_case)


def _block(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements directly inside a compound one."""
    for child in filter(_is_block, ast.iter_child_nodes(node)):
        yield from [child] if isinstance(child, ast.stmt) else _block(child)


def _same_function(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all that is in it, but for the functions that it defines."""
    yield node
    for child in ast.iter_child_nodes(node):
        yield from () if isinstance(child, _FUNCTIONS) else _same_function(child)


def _first_line(definition: ast.stmt) -> int:
    """As its code object has it: that of its first decorator."""
    return min(x.lineno for x in (definition, *getattr(definition, "decorator_list", ())))


def _together(nodes: Iterable[Any]) -> ast.AST:
    return ast.Tuple(list(nodes))


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or 0) + 1)


def _arguments(value: ast.AST) -> Iterator[ast.AST]:
    """What the outermost calls in an expression are given."""
    if isinstance(value, ast.Call):
        yield from (*value.args, *value.keywords)
    else:
        for child in ast.iter_child_nodes(value):
            yield from _arguments(child)

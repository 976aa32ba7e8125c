"""Reads from a program's source which of its variables descend from a model.

NumPy, plain Python and compiled code hide their operations, so only the source shows the way from
a model's call to a value. The reading ignores the order of statements, and so errs towards descent.
A function is known by the module that it is imported from, and a variable never by its name.
"""

import ast
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from tracediff.capture.operations.source_text import parsed

Variable = tuple[int, str]
"""The first line of its function, which is 0 for the script, and its name."""

_SCRIPT, _METHODS = 0, -1
_METADATA = {"shape", "ndim", "dtype", "device", "config"}
_METERS = {"time", "timeit", "datetime", "resource", "psutil", "tracemalloc"}
_CHOICES = {"argmax", "argmin", "argsort", "argpartition", "topk", "top_k", "round", "equal"}
_GENERATORS = {"default_rng", "RandomState", "Random"}
_SEEDS = {"seed", "key", "PRNGKey", "split", "fold_in"}
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


@dataclass(frozen=True)
class Descent:
    """The way from a model to a value."""

    lines: Sequence[int]
    """The statements on it, the last first."""
    variables: Sequence[str]
    """The variables on it."""
    code: int
    """A digest of the statements that make the value itself."""
    is_metered: bool
    """Whether a clock, or a gauge of memory, has gone into it too."""
    draws: str
    """What tells apart the random numbers that were drawn on the way. Empty if none were."""
    may_count: bool
    """Whether choices were made on the way, as for an accuracy."""
    is_leftover: bool = False
    """Whether it is only what the last turn of a loop left in a variable."""


@dataclass(frozen=True, eq=False)
class _Flow:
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


class Source:
    """The flows of values in one file."""

    def __init__(self, path: str, first_line: int) -> None:
        """If recording began at the `with` block on `first_line`, its function is that block."""
        self.runs: set[int] = set()
        """The lines that ran a model."""
        self.models: set[Variable] = set()
        """The variables that were seen to hold one."""
        self.draws: dict[int, str] = {}
        """The lines at which a framework drew random numbers, with what tells those apart."""
        self._path, self._first_line = path, first_line
        self._called_at = cache(lambda line: set(self._file.called_at(line)))

    def of_variable(self, function: int, name: str) -> Descent | None:
        """None if it does not descend from a model."""
        flows = [x for x in self._file.into.get((function, name), ()) if not x.is_argument]
        if (found := self._descent(flows, is_model=(function, name) in self.models)) is None:
            return None
        last = next((x for x in reversed(flows) if x.replaces), None)
        is_renewed = last and last.in_loop and (function, name) not in self._file.reads(last)
        return replace(found, is_leftover=bool(is_renewed) or all(x.in_loop for x in flows))

    def of_statement(self, line: int, *, only_arguments: bool) -> Descent | None:
        """Of all that a statement reads. A loop's leftover, read after the loop, makes it one."""
        flows = self._file.statements_at(line)
        if only_arguments:
            flows = [replace(flow, value=_together(_arguments(flow.value))) for flow in flows]
        if (found := self._descent(flows)) is None:
            return None
        read = (v for flow in flows if not flow.in_loop for v in self._file.reads(flow))
        origins = filter(None, (self.of_variable(*variable) for variable in read))
        return replace(found, is_leftover=any(origin.is_leftover for origin in origins))

    @cached_property
    def _file(self) -> "_File":
        return _File(parsed(self._path), self._first_line)

    def _descent(self, flows: Sequence[_Flow], *, is_model: bool = False) -> Descent | None:
        behind = self._behind(flows)
        models = self.models.union(*map(self._called_at, self.runs))
        runs = [flow for flow in behind if self._runs_model(flow)]
        weighed = [flow for flow in behind if not models.isdisjoint(self._file.reads(flow))]
        way = self._reached([*runs, *weighed], behind)
        if not (flows and (way or is_model)):
            return None
        calls = {flow: self._file.calls(flow) for flow in behind}
        read = (name for flow in way for _, name in self._file.reads(flow))
        # What a statement draws as it runs the model is most often the model's input.
        after = self._reached(runs, behind)
        drawn = [x for flow in after if flow not in runs for x in calls[flow] if _is_draw(x)]
        drawn += [self.draws[n] for flow in after for n in flow.calling_lines if n in self.draws]
        drawn += [x for flow in runs for x in calls[flow][:1] if _is_draw(x)]
        return Descent(
            lines=list(dict.fromkeys(flow.statement.lineno for flow in way or flows)),
            variables=sorted(set(read)),
            code=zlib.crc32("".join(ast.dump(flow.value) for flow in flows).encode()),
            is_metered=any(_is_meter(path) for paths in calls.values() for path in paths),
            draws=" ".join(sorted(set(drawn))),
            may_count=any(flow.chooses for flow in way),
        )

    def _behind(self, flows: Sequence[_Flow]) -> list[_Flow]:
        """These and all that may have gone into them, nearest first.

        A call reads its own arguments, so the way through a function never leaves by another call.
        """
        pending, seen = [(flow, True) for flow in flows], dict.fromkeys(flows)
        for flow, may_leave in pending:
            for earlier in self._before(flow):
                if earlier not in seen and (may_leave or not earlier.is_argument):
                    seen[earlier] = None
                    pending.append((earlier, may_leave and not earlier.is_returned))
        return list(seen)

    def _before(self, flow: _Flow) -> Iterator[_Flow]:
        return (x for read in self._file.reads(flow) for x in self._file.into.get(read, ()))

    def _reached(self, starts: Sequence[_Flow], flows: Sequence[_Flow]) -> list[_Flow]:
        """Those of `flows` that a value can get to from `starts`."""
        readers = defaultdict(list)
        for flow in flows:
            for earlier in self._before(flow):
                readers[earlier].append(flow)
        pending, found = list(starts), set(starts)
        for flow in pending:
            pending += (fresh := [x for x in readers[flow] if x not in found])
            found.update(fresh)
        return [flow for flow in flows if flow in found]

    def _runs_model(self, flow: _Flow) -> bool:
        return flow.reads_gradient or not self.runs.isdisjoint(flow.calling_lines)


class _File:
    """What flows into each variable of a module."""

    def __init__(self, module: ast.Module, first_line: int) -> None:
        self.into: dict[Variable, list[_Flow]] = defaultdict(list)
        self._first_line = first_line
        self._imports = dict(_imports(module))
        self._definitions = {x.name: x for x in ast.walk(module) if isinstance(x, _FUNCTIONS)}
        self._locals: dict[int, Collection[str]] = {}
        self._classes: dict[int, int] = {}
        self._statements: list[_Flow] = []
        self._reads: dict[_Flow, list[Variable]] = {}
        self._follow(module.body, (), in_loop=False, is_sure=True)

    def reads(self, flow: _Flow) -> list[Variable]:
        if flow not in self._reads:
            nodes = list(_read_in(flow.value))
            inner = {x.id for x in nodes if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
            inner |= {x.arg for x in nodes if isinstance(x, ast.arg)}
            names = (x.id for x in nodes if isinstance(x, ast.Name) and x.id not in inner)
            methods = ((_METHODS, x.attr) for x in nodes if isinstance(x, ast.Attribute))
            found = [*(self._variable(name, flow.functions) for name in names), *methods]
            self._reads[flow] = [variable for variable in found if variable in self.into]
        return self._reads[flow]

    def statements_at(self, line: int) -> list[_Flow]:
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

    def calls(self, flow: _Flow) -> list[str]:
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
            flow = _Flow(head, statement, functions, in_loop)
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

    def _bind_all(self, whole: _Flow, *, is_sure: bool) -> None:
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

    def _bind_returned(self, flow: _Flow) -> None:
        for name, definition in self._definitions.items():
            if (line := _first_line(definition)) in flow.functions[:1]:
                self.into[_METHODS if line in self._classes else _SCRIPT, name].append(flow)

    def _bind_arguments(self, call: ast.Call, whole: _Flow) -> None:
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


def _is_meter(path: str) -> bool:
    return path.partition(".")[0] in _METERS or "memory" in path or path.endswith("cuda.Event")


def _is_draw(path: str) -> bool:
    *modules, function = path.split(".")
    return "random" in modules and function not in _SEEDS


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


def _arguments(value: ast.AST) -> Iterator[ast.AST]:
    """What the outermost calls in an expression are given."""
    if isinstance(value, ast.Call):
        yield from (*value.args, *value.keywords)
    else:
        for child in ast.iter_child_nodes(value):
            yield from _arguments(child)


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

"""Describes each run of one session as a graph."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tracediff.recorder import GraphNode, GraphRun, Value, listed, rounding_note
from tracediff_onnx.graphs import Graph, writes
from tracediff_onnx.nodes import Template, templates
from tracediff_onnx.probes import Runtime, optimized_graph
from tracediff_onnx.quantized import with_scales
from tracediff_onnx.scopes import model_class
from tracediff_onnx.values import as_declared
from tracediff_onnx.watching import Seen, Watcher

_CACHE = re.compile(r"\b(past|present)s?\b|cache(?! position)")
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+")
_RANDOM = re.compile("Random|Multinomial|Bernoulli")
_MOST_ITERATIONS = 256

Edges = ChainMap[str, Value]


class WatchedModel:
    def __init__(self, runner: Any, root: str, disabled_optimizers: Any) -> None:
        path = runner._model_path
        self._file = str(Path(path).absolute()) if path else "<bytes>"
        self._root = root
        self._inputs = {value.name: value.type for value in runner.get_inputs()}
        self._outputs = [value.name for value in runner.get_outputs()]
        self._templates = cache(templates)
        self._watcher: Watcher | None = None
        self._type = "Graph"
        runtime = Runtime.of(runner)
        self._products = runtime.products
        self.notes: list[str] = []
        if self._products:
            self.notes.append(rounding_note("CUDA", self._products, "set the option use_tf32 to 0"))
        # The runtime has no one type of error, and neither has the parser.
        try:
            plain = Graph.of(
                onnx.load(path) if path else onnx.load_from_string(runner._model_bytes)
            )
        except Exception:
            self._give_up("it is not an .onnx file with its weights beside it")
            return
        optimized = None
        try:
            optimized = optimized_graph(runner, runtime, disabled_optimizers)
        except Exception:
            self.notes.append(
                f"the graph that really ran for {self._root} could not be saved, as when a "
                "provider compiles it. The values inside are those of the file's nodes, run singly"
            )
        self._watcher, self._type = Watcher(plain, optimized, runtime), model_class(plain)

    @np.errstate(all="ignore")
    def describe(self, feeds: Mapping[str, Any], results: Mapping[str, Any]) -> GraphRun:
        """The outputs are the program's own."""
        names = (name for name in (*self._inputs, *feeds) if name in feeds)
        given = {name: as_declared(feeds[name], self._inputs.get(name, "")) for name in names}
        edges: Edges = ChainMap({name: _value(name, tensor) for name, tensor in given.items()})
        inputs, walk = list(edges.values()), _Walk(self._templates)
        try:
            if self._watcher:
                walk.through(self._watcher, Seen(given, given), edges, edges.copy())
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            self._give_up("its nodes do not run outside the program's session")
            walk = _Walk(self._templates)
        draws = any(_RANDOM.match(node.type) for node in walk.nodes)
        outputs = [edges.get(name) or Value(name) for name in self._outputs if name in results]
        if changed := [x.name for x in outputs if not _is_same(x.tensor, results[x.name])]:
            self.notes.append(
                f"{listed(changed)} came out differently when {self._root} was run again to see "
                f"inside it{', since it draws random numbers' * draws}. Its outputs in the trace "
                "are the program's own, and the values inside are of the second run"
            )
        for value in outputs:
            value.tensor, value.is_constant = results[value.name], False
            value.cached = _names_cache(value.name)
        return GraphRun(
            root=self._root,
            type=self._type,
            file=self._file,
            inputs=inputs,
            outputs=outputs,
            nodes=walk.nodes,
            optimized=walk.optimized,
            draws=draws,
            products=self._products,
        )

    def _give_up(self, reason: str) -> None:
        self._watcher = None
        self.notes.append(f"only the inputs and outputs of {self._root} were captured: {reason}")


class _Walk:
    """Joins the nodes of one run to their values, going into each branch and loop that is taken."""

    def __init__(self, templates: Callable[[Graph], Sequence[Template]]) -> None:
        self._templates = templates
        self.nodes: list[GraphNode] = []
        self.optimized: list[GraphNode] = []

    def through(self, watcher: Watcher, known: Seen, edges: Edges, ran_edges: Edges) -> Seen:
        seen, graph = watcher.run(known), watcher.plain
        values = ChainMap(dict(seen.plain), *graph.constants.maps)
        for name in graph.constants.maps[0].keys() - edges.maps[0].keys():
            edges[name] = Value(name, with_scales(graph, name, values), is_constant=True)
        own = self._templates(graph)
        for template in own:
            for name in writes(template.proto):
                edges[name] = Value(name, with_scales(graph, name, values), template.is_constant)
        ran_edges.update({x.name: edges[name] for name, x in watcher.survivors.items()})
        self._add_optimized(watcher, seen, edges, ran_edges)
        for template in own:
            inner = list(self._inside(watcher, template.proto, seen, edges, ran_edges))
            self.nodes.append(_joined(template, edges, inner))
        return seen

    def _add_optimized(self, watcher: Watcher, seen: Seen, edges: Edges, ran_edges: Edges) -> None:
        if (graph := watcher.optimized) is None:
            return
        for name, array in graph.constants.maps[0].items():
            ran_edges.setdefault(name, edges.get(name) or Value(name, array, is_constant=True))
        plain = self._templates(watcher.plain)
        stated = {x.node.name: x.node for x in plain}
        makers = {edges[k]: x.node for x in plain for k in writes(x.proto)}
        nodes = []
        for template in self._templates(graph):
            for name in writes(template.proto):
                ran_edges.setdefault(name, Value(name, seen.optimized[name]))
            nodes.append(_joined(replace(template, weights={}), ran_edges))
        # A node that the optimiser made stands where the first of the file's that it leads to does.
        for node in reversed(nodes):
            later = (makers[value] for value in node.outputs if value in makers)
            original = stated.get(node.name.partition("/")[0] or node.name) or next(later, node)
            makers = dict.fromkeys(node.inputs, original) | makers
            if node.type not in ("If", "Loop"):
                self.optimized.append(replace(node, number=original.number, lines=original.lines))

    def _inside(
        self, watcher: Watcher, node: Any, seen: Seen, edges: Edges, ran_edges: Edges
    ) -> Iterator[Value]:
        """What a node's subgraph hands back."""

        def run(attribute: str, given: Sequence[Value]) -> list[Value]:
            inner = watcher.inside(node, attribute)
            names = [value.name for value in inner.plain.proto.input]
            own = edges.new_child(dict(zip(names, given, strict=True)))
            known = seen.given({name: own[name].tensor for name in names})
            self.through(inner, known, own, ran_edges.new_child(dict(own.maps[0])))
            return [own[value.name] for value in inner.plain.proto.output]

        if node.op_type == "If":
            yield from run("then_branch" if edges[node.input[0]].tensor else "else_branch", [])
        elif node.op_type == "Loop":
            most, first, *carried = (edges[name] if name else None for name in node.input)
            state = [first or Value("condition", np.array(True)), *filter(None, carried)]
            turns = range(most.tensor.item()) if most else count()
            for turn in islice(turns, _MOST_ITERATIONS):
                if first and not state[0].tensor:
                    break
                results = run("body", [Value("iteration", np.array(turn, np.int64)), *state])
                state = results[: len(state)]
                yield from results[len(state) :]
            yield from state


def _joined(template: Template, edges: Edges, inner: Sequence[Value] = ()) -> GraphNode:
    return replace(
        template.node,
        inputs=[*(edges[name] for name in template.proto.input if name), *inner],
        outputs=[edges[name] for name in writes(template.proto)],
        weights={path: edges[name] for path, name in template.weights.items()},
    )


def _value(name: str, tensor: Any) -> Value:
    return Value(name, tensor, cached=_names_cache(name) and np.ndim(tensor) > 1)


def _names_cache(name: str) -> bool:
    """By whole words, since a cache may go uncompared and `representation` is none."""
    return bool(_CACHE.search(" ".join(_WORD.findall(name)).lower()))


def _is_same(recorded: Any, result: Any) -> bool:
    if not (isinstance(recorded, np.ndarray) and isinstance(result, np.ndarray)):
        return True
    return result.dtype == object or recorded.tobytes() == result.tobytes()

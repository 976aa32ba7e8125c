"""Gets every value of a graph, without changing the ones that the program's session computes.

Making a value an output keeps the optimiser from fusing it away, which changes the results and
may hide the fault. So it is the optimised graph that is opened up. A value that it no longer has
is then worked out by the file's own nodes, from the values that it does have.
"""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tracediff_onnx.graphs import Graph, subgraphs, writes
from tracediff_onnx.probes import Probe, Runtime
from tracediff_onnx.survivors import Survivor, survivors


@dataclass(frozen=True)
class Seen:
    """Values by their names in each graph, with those of the graphs around it."""

    plain: Mapping[str, Any]
    optimized: Mapping[str, Any]

    def given(self, values: Mapping[str, Any]) -> "Seen":
        return Seen({**self.plain, **values}, {**self.optimized, **values})


class Watcher:
    def __init__(self, plain: Graph, optimized: Graph | None, runtime: Runtime) -> None:
        self.plain, self.optimized, self._runtime = plain, optimized, runtime
        self.survivors: Mapping[str, Survivor] = {}
        self._ran = optimized and Probe(optimized, optimized.nodes, runtime)
        self._rest: Probe | None = None
        self._inner: dict[tuple[str, str], Watcher] = {}

    def run(self, known: Seen) -> Seen:
        ran = self._ran.run(known.optimized) if self._ran else {}
        if self._rest is None:
            whole = Probe(self.plain, self.plain.nodes, self._runtime)
            self.survivors = survivors(whole.run(known.plain), ran) if ran else {}
            self._rest = Probe(self.plain, self._nodes_fused_away(), self._runtime)
        real = {name: x.arrange(ran[x.name]) for name, x in self.survivors.items()}
        feeds = {
            name: real[name] if x.dtype is None else np.asarray(real[name], x.dtype, order="C")
            for name, x in self.survivors.items()
        }
        rest = self._rest.run(ChainMap(feeds, dict(known.plain)))
        return Seen({**known.plain, **rest, **real}, {**known.optimized, **ran})

    def inside(self, node: Any, attribute: str) -> "Watcher":
        """The watcher of one of a node's subgraphs."""
        key = node.output[0], attribute
        if key not in self._inner:
            plain = Graph(subgraphs(node)[attribute], self.plain.model, self.plain)
            survivor, outer = self.survivors.get(node.output[0]), self.optimized
            branches = subgraphs(outer.makers[survivor.name]) if outer and survivor else {}
            optimized = None
            if outer and attribute in branches:
                optimized = Graph(branches[attribute], outer.model, outer)
            self._inner[key] = Watcher(plain, optimized, self._runtime)
        return self._inner[key]

    def _nodes_fused_away(self) -> list[Any]:
        """Where one also makes a value that survived, its users are given the real one."""
        nodes = []
        for node in self.plain.nodes:
            if any(name not in self.survivors for name in writes(node)):
                nodes.append(copy := onnx.NodeProto())
                copy.CopyFrom(node)
                copy.output[:] = [x + " (plain)" * (x in self.survivors) for x in node.output]
        return nodes

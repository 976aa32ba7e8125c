"""Makes a run of a model of each graph that a program computes."""

from collections.abc import Sequence

from tracediff.recorder import GraphNode, GraphRun, Session, Value
from tracediff_ggml.files import ModelFile, StoredWeights
from tracediff_ggml.layers import with_scopes
from tracediff_ggml.nodes import Graph
from tracediff_ggml.snapshots import Snapshot

_RESULTS = {
    "result_output": "logits",
    "result_embd": "last_hidden_state",
    "result_norm": "last_hidden_state",
}
"""What llama.cpp and transformers call each, the most wanted first."""
_LONGEST_WARM_UP = 2


class Runs:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._labels: dict[ModelFile, str] = {}
        self._held: GraphRun | None = None
        self._begun_roots: set[str] = set()
        session.add_framework(StoredWeights())

    def add(self, snapshots: Sequence[Snapshot], files: Sequence[ModelFile]) -> None:
        """`files` may hold its weights. The last that holds the most of them does."""
        leaves = [seen for seen in snapshots if seen.tensor.is_leaf and not seen.data]
        file = max(
            reversed(files), key=lambda f: sum(map(bool, map(f.weight, leaves))), default=None
        )
        graph = Graph(snapshots, file.weight if file else lambda _: None)
        if file and any(node.weights for node in graph.nodes):
            self._add(self._described(graph, file), file)
        elif any(seen.name.endswith(".weight") for seen in leaves):
            self._session.note(
                "a graph was not captured, because its weights are in no GGUF file that the gguf "
                "package can read. Try `pip install --upgrade gguf`"
            )

    def finish(self) -> None:
        if self._held and self._held.root not in self._begun_roots:
            self._session.graphs.add(self._held)
        self._held = None

    def _add(self, run: GraphRun, file: ModelFile) -> None:
        """A run on a special token or two is a warm-up, unless the next goes on from it."""
        held, self._held = self._held, None
        if held and run.first_position:
            self._session.graphs.add(held)
        tokens = [x for value in run.inputs[:1] for x in value.tensor.flat[: _LONGEST_WARM_UP + 1]]
        # A recurrent model states no position, so only its first runs are known to start afresh.
        is_fresh = run.first_position == 0 or run.root not in self._begun_roots
        is_special = 0 < len(tokens) <= _LONGEST_WARM_UP and set(tokens) <= file.special_tokens
        if is_special and is_fresh and not run.first_position:
            self._held = run
        else:
            self._begun_roots.add(run.root)
            self._session.graphs.add(run)

    def _described(self, graph: Graph, file: ModelFile) -> GraphRun:
        if file not in self._labels:
            self._labels[file] = self._session.graphs.label(file.name)
        named = {node.name: node.outputs[0] for node in graph.nodes}
        result = next((named[name] for name in _RESULTS if name in named), None)
        result = result or graph.nodes[-1].outputs[0]
        nodes = with_scopes(graph.leading_to(result))
        result.name = _RESULTS.get(result.name, result.name)
        tokens = _index_of(nodes, graph.inputs, "token_embd.weight")
        positions = next((x.inputs[1] for x in nodes if x.type == "ROPE"), None)
        positions = positions or _index_of(nodes, graph.inputs, "position_embd.weight")
        inputs, first = [x for x in graph.inputs if x.tensor is not None], None
        if tokens:
            tokens.name, inputs = "input_ids", [tokens]
        if tokens and positions and positions.tensor is not None:
            first = int(positions.tensor.flat[0])
            if positions.tensor.shape == tokens.tensor.shape:
                positions.name, inputs = "position_ids", [tokens, positions]
        return GraphRun(
            root=self._labels[file],
            type=file.architecture,
            file=file.paths[0],
            inputs=inputs,
            outputs=[result],
            nodes=nodes,
            first_position=first,
        )


def _index_of(nodes: Sequence[GraphNode], inputs: Sequence[Value], table: str) -> Value | None:
    lookups = (node for node in nodes if node.type == "GET_ROWS" and table in node.weights)
    return next((node.inputs[1] for node in lookups if node.inputs[1] in inputs), None)

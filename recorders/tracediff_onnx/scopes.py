"""The module and the source line that each node was exported from."""

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from tracediff.recorder import Scope, dotted
from tracediff_onnx.graphs import Graph, subgraphs

Scopes = tuple[Scope, ...]

_METADATA = "pkg.torch.onnx."
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_PYTORCH = re.compile(r"[/\\]torch[/\\]")
_REPEAT = re.compile(r"(.+)_(\d+)")
_MOST_LINES = 2
_LOWEST = {"int8": -128, "uint8": 0, "int16": -32768, "uint16": 0}


def scopes_of(graph: Graph, weights: Mapping[int, Sequence[str]]) -> dict[int, Scopes]:
    """By the id of each node. `weights` are the names of those that each node uses."""
    stated = {id(node): _from_metadata(node) for node in graph.nodes}
    if any(stated.values()):
        stated |= {id(n): _unfolded(stated[id(n)], n, weights[id(n)]) for n in graph.nodes}
    else:
        stated = _from_names(graph, weights)
    return _completed(graph, stated, weights) if any(stated.values()) else _flat(graph, weights)


def model_class(graph: Graph) -> str:
    classes = filter(None, (_listed(node, "class_hierarchy") for node in graph.nodes))
    return next(classes, ["Graph"])[0].rpartition(".")[2]


def lines_of(node: Any) -> list[tuple[str, int]]:
    frames = _FRAME.findall(_metadata(node).get("stack_trace", ""))
    own = [(file, int(line)) for file, line in reversed(frames) if not _PYTORCH.search(file)]
    return own[:_MOST_LINES]


def _from_metadata(node: Any) -> Scopes | None:
    """As `dynamo=True` leaves it: the model first, and last the operator."""
    paths, classes = _listed(node, "name_scopes"), _listed(node, "class_hierarchy")
    named = zip(paths[1:-1], classes[1:-1], strict=False)
    return tuple(Scope(path, kind.rpartition(".")[2]) for path, kind in named) if paths else None


def _unfolded(scopes: Scopes | None, node: Any, weights: Sequence[str]) -> Scopes | None:
    """A convolution that a norm was folded into is given the norm's place, but keeps its weight."""
    is_folded = scopes and "Conv" in node.op_type and "Norm" in scopes[-1].type
    return _in_owner(scopes, node, weights) if scopes and is_folded else scopes


def _in_owner(near: Scopes, node: Any, weights: Sequence[str]) -> Scopes:
    """The module of the node's weight, if that still has its name."""
    owner = weights[0].rpartition(".")[0] if weights else ""
    if not owner or (near and near[-1].path == owner):
        return near
    return (*(x for x in near if owner.startswith(f"{x.path}.")), Scope(owner, node.op_type))


def _from_names(graph: Graph, weights: Mapping[int, Sequence[str]]) -> dict[int, Scopes | None]:
    """As `dynamo=False` leaves them: `/layer1/layer1.0/relu_1/Relu`."""
    paths = {id(node): _paths(node.name) for node in graph.nodes}
    inside: dict[str, list[Any]] = {}
    for node in graph.nodes:
        for path in paths[id(node)] or ():
            inside.setdefault(path, []).append(node)

    def used(path: str) -> Collection[str]:
        return {name for node in inside[path] for name in weights[id(node)]}

    def scope(path: str) -> Scope:
        kinds = {node.op_type for node in inside[path]} - {"Constant"}
        repeat = _REPEAT.fullmatch(path)
        if repeat and repeat[1] in inside and used(repeat[1]) == used(path):
            return Scope(repeat[1], scope(repeat[1]).type, int(repeat[2]))
        return Scope(path, kinds.pop() if len(kinds) == 1 else path.rpartition(".")[2])

    scopes = {path: scope(path) for path in inside}
    return {key: x if x is None else tuple(map(scopes.__getitem__, x)) for key, x in paths.items()}


def _paths(name: str) -> list[str] | None:
    # A quantiser names its nodes after the value that they convert, and they are no module's.
    if not name.startswith("/") or name.endswith("uantizeLinear"):
        return None
    paths: list[str] = []
    for part in name.split("/")[1:-1]:
        # A numbered child repeats the name of its container.
        parent, (container, _, number) = "".join(paths[-1:]), part.rpartition(".")
        is_member = number[:1].isdigit() and f".{parent}".endswith(f".{container}")
        paths.append(dotted(parent, number if is_member and container else part))
    return paths


def _completed(
    graph: Graph, stated: Mapping[int, Scopes | None], weights: Mapping[int, Sequence[str]]
) -> dict[int, Scopes]:
    """A node that a later tool put in belongs to the innermost module around its neighbours."""
    results = {value.name for value in graph.proto.output}
    after: dict[int, Scopes] = {}
    for node in reversed(graph.nodes):
        users = [after[id(user)] for name in node.output for user in graph.users.get(name, ())]
        is_outermost = subgraphs(node) or results.intersection(node.output)
        own = stated[id(node)]
        if own is None:
            own = _in_owner(() if is_outermost else _common(users), node, weights[id(node)])
        after[id(node)] = own
    found: dict[int, Scopes] = {}
    for node in graph.nodes:
        makers = (found[id(graph.makers[name])] for name in node.input if name in graph.makers)
        shared = max((_common([x, after[id(node)]]) for x in makers), key=len, default=())
        is_placed = stated[id(node)] is not None or weights[id(node)]
        found[id(node)] = after[id(node)] if is_placed else shared
        if _stands_for_relu(graph, node) and (maker := graph.makers.get(node.input[0])):
            # It then comes straight after the layer, and inside whatever is around that.
            own = found[id(maker)]
            found[id(node)] = own[:-1] if weights[id(maker)] else own
    return found


def _stands_for_relu(graph: Graph, node: Any) -> bool:
    """A quantiser drops a ReLU, since codes that begin at zero cut off what is negative anyway."""
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear") or len(node.input) < 3:
        return False
    zero = graph.constants.get(node.input[2])
    return zero is not None and zero.size == 1 and zero.item() == _LOWEST.get(zero.dtype.name)


def _flat(graph: Graph, weights: Mapping[int, Sequence[str]]) -> dict[int, Scopes]:
    """With no modules to go by each node is one, and a product keeps the sum that adds its bias."""
    found: dict[int, Scopes] = {}
    for node in (node for node in graph.nodes if id(node) not in found):
        users = graph.users.get(node.output[0], []) if node.op_type == "MatMul" else []
        layer = [node, *(x for x in users if x.op_type == "Add" and weights[id(x)])]
        owners = (name.rpartition(".")[0] for x in layer for name in weights[id(x)])
        path = next(filter(None, owners), node.name or node.output[0])
        found |= dict.fromkeys(map(id, layer), (Scope(path, node.op_type),))
    return found


def _common(several: Iterable[Scopes]) -> Scopes:
    levels = takewhile(lambda level: len(set(level)) == 1, zip(*several, strict=False))
    return tuple(level[0] for level in levels)


def _listed(node: Any, key: str) -> list[str]:
    return list(ast.literal_eval(_metadata(node).get(key, "[]")))


def _metadata(node: Any) -> dict[str, str]:
    return {item.key.removeprefix(_METADATA): item.value for item in node.metadata_props}

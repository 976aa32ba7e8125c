"""Runs nodes in a session of our own, in which every value is an output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from tracediff_onnx.graphs import Graph, reads, writes
from tracediff_onnx.values import NUMPY_LACKS, as_feed, as_ort_value, on_host

_FATAL_ONLY = 4


@dataclass(frozen=True)
class Runtime:
    """What the program's session runs on."""

    providers: Sequence[str]
    provider_options: Sequence[Mapping[str, str]]
    threads: int

    @classmethod
    def of(cls, runner: Any) -> "Runtime":
        providers, options = runner.get_providers(), runner.get_provider_options()
        # A captured CUDA graph would serve only the memory that it was captured with.
        own = [
            {k: x for k, x in options.get(name, {}).items() if "cuda_graph" not in k}
            for name in providers
        ]
        return cls(providers, own, runner.get_session_options().intra_op_num_threads)

    @property
    def products(self) -> str:
        """What float32 operands are rounded to. CUDA's provider uses TF32 by default."""
        return "tfloat32" * any(own.get("use_tf32") == "1" for own in self.provider_options)

    def start(self, model: str | bytes, options: Any, **more: Any) -> Any:
        options.log_severity_level, options.enable_profiling = _FATAL_ONLY, False
        return ort.InferenceSession(
            model, options, self.providers, self.provider_options, enable_fallback=False, **more
        )


def optimized_graph(runner: Any, runtime: Runtime, disabled_optimizers: Any) -> Graph:
    """What the runtime makes of the program's model, with the program's options."""
    options = runner._sess.session_options  # A new copy each time, unlike the public one.
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        source = runner._model_path or runner._model_bytes
        runtime.start(source, options, disabled_optimizers=disabled_optimizers)
        return Graph.of(onnx.load(path))


class Probe:
    """No optimiser runs, so the nodes are the very ones that it is given."""

    def __init__(self, graph: Graph, nodes: Sequence[Any], runtime: Runtime) -> None:
        self._graph, self._nodes, self._runtime = graph, nodes, runtime
        self._made = [name for node in nodes for name in writes(node)]
        self._taken = {name for node in nodes for name in reads(node)} - set(self._made)
        self._runner: Any = None
        self._signature: list[Any] = []

    def run(self, known: Mapping[str, Any]) -> dict[str, Any]:
        if not self._nodes:
            return {}
        feeds = {name: known[name] for name in sorted(self._taken) if name in known}
        signature = [self._declared(name, value) for name, value in feeds.items()]
        if self._runner is None or signature != self._signature:
            self._runner, self._signature = self._start(signature), signature
        feeds = {name: as_feed(value) for name, value in feeds.items()}
        outputs = self._runner.get_outputs()
        raw = [x.name for x in outputs if any(word in x.type for word in NUMPY_LACKS)]
        plain = [x.name for x in outputs if x.name not in raw]
        found = dict(zip(plain, self._runner.run(plain, feeds), strict=True)) if plain else {}
        if raw:
            wrapped = {name: as_ort_value(value) for name, value in feeds.items()}
            values = self._runner.run_with_ort_values(raw, wrapped)
            found |= zip(raw, map(on_host, values), strict=True)
        return found

    def _declared(self, name: str, value: Any) -> Any:
        """With no sizes, so that one session serves all shapes."""
        if isinstance(value, np.ndarray):
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
            return helper.make_tensor_value_info(name, element, [None] * value.ndim)
        if declared := next((x for x in self._graph.proto.input if x.name == name), None):
            return declared
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("float32"))
        return helper.make_tensor_sequence_value_info(name, element, None)

    def _start(self, inputs: Sequence[Any]) -> Any:
        graph = self._graph
        constants = [graph.initializers[name] for name in self._taken - {x.name for x in inputs}]
        outputs = list(map(helper.make_empty_tensor_value_info, self._made))
        model = helper.make_model(
            helper.make_graph(self._nodes, "probe", inputs, outputs, constants),
            opset_imports=graph.model.opset_import,
            ir_version=max(graph.model.ir_version, 4),  # Before that, each constant was an input.
        )
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = self._runtime.threads
        options.enable_cpu_mem_arena = False
        if large := [x.name for x in constants if x.data_location == x.EXTERNAL]:
            self._weights = [as_ort_value(graph.constants[name]) for name in large]
            options.add_external_initializers(large, self._weights)
        return self._runtime.start(model.SerializeToString(), options)

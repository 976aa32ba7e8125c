from graphlib import TopologicalSorter

import grimp

RECORDERS = ("ggml", "jax", "keras", "mlx", "nki", "onnx", "torch")
PACKAGES = ("tracediff", *(f"tracediff_{name}" for name in RECORDERS))


def test_no_file_imports_itself_through_others():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules

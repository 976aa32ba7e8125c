"""Which reader a file goes to."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tracediff.errors import TracediffError
from tracediff.trace.foreign import numpy_files, pickle_files, plain_files, safetensors_files
from tracediff.trace.foreign.tensor import ForeignTensor, reading

READERS: Mapping[str, Callable[[Path], Iterable[ForeignTensor]]] = {
    ".safetensors": safetensors_files.read,
    ".npy": numpy_files.read_npy,
    ".npz": numpy_files.read_npz,
    **dict.fromkeys([".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle"], pickle_files.read),
    **dict.fromkeys(plain_files.RAW_TYPES, plain_files.read),
}
"""By suffix. Of two files in a folder that have one key, the earlier kind keeps it as its name."""

_UNREADABLE = {
    *(".h5", ".hdf5", ".hdf", ".keras", ".pb", ".tflite", ".msgpack", ".flax", ".eqx"),
    *(".onnx", ".onnx_data", ".ort", ".gguf", ".ggml", ".ot", ".pte", ".pt2", ".distcp", ".nemo"),
    *(".mlmodel", ".engine", ".plan", ".neff", ".pdparams", ".joblib", ".mat", ".nc", ".raw"),
}
_UNREADABLE_ENDINGS = (".onnx.data", ".pth.tar", ".pt.tar", ".npy.gz", ".pkl.gz", "manifest.ocdbt")


def tensors_in(file: Path) -> list[ForeignTensor] | None:
    """None for a file of no known kind. Raises TracediffError for one that cannot be read."""
    name, suffix = file.name.lower(), file.suffix.lower()
    if suffix in _UNREADABLE or suffix.startswith(".data-") or name.endswith(_UNREADABLE_ENDINGS):
        raise TracediffError(
            f"{file} is in a format that tracediff does not read. Save it as safetensors or .npz."
        )
    is_index = name.endswith(safetensors_files.INDEX_SUFFIX)
    if (read := safetensors_files.read_indexed if is_index else READERS.get(suffix)) is None:
        return None
    with reading(file):
        tensors = list(read(file))
    for key, count in Counter(tensor.name for tensor in tensors).items():
        if count > 1:
            raise TracediffError(f"{key!r} is in {file} twice. Save each key once.")
    return tensors

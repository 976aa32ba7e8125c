"""Writes a copy of a GGUF model that has only its first layers. llama.cpp loads all or nothing."""

import re
from pathlib import Path

import gguf

from tracediff.recorder import check_layers
from tracediff_ggml.files import ModelFile

_LAYER = re.compile(r"blk\.(\d+)\.")
_NOT_COPIED = ("GGUF.", "split.", "general.architecture", "general.alignment")


def with_first_layers(path: str, layers: int, folder: Path) -> Path:
    model = ModelFile(path)
    readers = list(map(gguf.GGUFReader, model.paths))
    fields, own = readers[0].fields, f"{model.architecture}."
    count = fields[f"{own}block_count"].contents() if f"{own}block_count" in fields else 0
    check_layers(layers, count)
    writer = gguf.GGUFWriter(folder / "model.gguf", model.architecture)
    for name, field in fields.items():
        value = layers if name == f"{own}block_count" else field.contents()
        if isinstance(value, list) and len(value) == count and name.startswith(own):
            value = value[:layers]
        if not name.startswith(_NOT_COPIED):
            writer.add_key_value(name, value, *field.types[:2])
    for tensor in (tensor for reader in readers for tensor in reader.tensors):
        if not (layer := _LAYER.match(tensor.name)) or int(layer[1]) < layers:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"

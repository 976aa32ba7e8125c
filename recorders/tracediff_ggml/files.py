"""A model's weights, read from its GGUF files: in memory they may be repacked beyond reading."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tracediff.recorder import HostTensor, Tensors, UnreadableError, decoded_type, dtype_named, is_a
from tracediff_ggml.snapshots import PLAIN_TYPES, Snapshot

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def bits_of(ggml_type: str) -> int:
    """For each value of a quantised type, such as `Q4_K` or `IQ3_S`. Three levels take two."""
    return max(int(next(filter(str.isdigit, ggml_type))), 2)


@dataclass(frozen=True, eq=False)
class StoredWeight:
    tensor: Any

    @property
    def type(self) -> str:
        return str(self.tensor.tensor_type.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.tensor.shape[::-1]))


class ModelFile:
    def __init__(self, path: str) -> None:
        split = _SPLIT.fullmatch(path)
        numbers = range(1, int(split[2]) + 1) if split else ()
        self.paths = [f"{split[1]}-{n:05}-of-{split[2]}.gguf" for n in numbers if split] or [path]
        self.name = Path(self.paths[0]).name

    @property
    def architecture(self) -> str:
        return str(self._field("general.architecture") or "Graph")

    @cached_property
    def special_tokens(self) -> set[int]:
        """With the first three, which llama.cpp takes for those that a file does not name."""
        ids = (self._field(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos"))
        return {0, 1, 2, *filter(None, ids)}

    def weight(self, leaf: Snapshot) -> StoredWeight | None:
        weight = self._weights.get(leaf.name)
        fits = weight and weight.tensor.n_elements == np.prod(leaf.tensor.sizes)
        return weight if weight and fits and weight.type == leaf.type else None

    def close(self) -> None:
        """Unmap it. The callback that refers to this lives as long as the process."""
        for name in ("_readers", "_weights"):
            vars(self).pop(name, None)

    @cached_property
    def _readers(self) -> list[Any]:
        """None of a file that is newer than the gguf package."""
        try:
            return list(map(gguf.GGUFReader, self.paths))
        except (ValueError, OSError):
            return []

    @cached_property
    def _weights(self) -> Mapping[str, StoredWeight]:
        return {x.name: StoredWeight(x) for reader in self._readers for x in reader.tensors}

    def _field(self, key: str) -> Any:
        field = self._readers[0].get_field(key) if self._readers else None
        return field.contents() if field else None


class StoredWeights(Tensors):
    immutable = True

    def is_tensor(self, value: object) -> bool:
        return is_a(value, StoredWeight)

    def dtype(self, tensor: StoredWeight) -> str:
        return PLAIN_TYPES.get(tensor.type) or decoded_type(bits_of(tensor.type))

    def to_host(self, tensor: StoredWeight) -> HostTensor:
        data, dtype = np.asarray(tensor.tensor.data), dtype_named(self.dtype(tensor))
        try:
            if tensor.type not in PLAIN_TYPES:
                data = gguf.quants.dequantize(data, tensor.tensor.tensor_type)
        except NotImplementedError:
            raise UnreadableError(f"the gguf package cannot decode {tensor.type}") from None
        return HostTensor(data.view(str(dtype.stored_as)).reshape(tensor.shape), dtype.name)

    def environment(self) -> Mapping[str, Any]:
        return {}

    def watch_gradient(self, tensor: Any, receive: Callable[[Any], Any]) -> Any:
        return None

    def random_state(self) -> object:
        return None

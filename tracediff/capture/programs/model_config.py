"""What a pretrained model's `config.json` says about its layers, its windows and its size."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracediff.errors import TracediffError

_FILE = "config.json"
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_WIDTH = ("hidden_size", "n_embd", "d_model", "dim")
_POSITIONS = ("max_position_embeddings", "n_positions")
_WINDOW = re.compile(
    r"(sliding_|attention_)?window(_size)?|(attention_)?chunk_size|local_attention"
    r"|original_max_position_embeddings"
)
_GENERATING = ("ForCausalLM", "LMHeadModel")
_TENSORS_IN_LAYER = 30
"""About how many times its width a layer records for each token."""


@dataclass(frozen=True)
class ModelConfig:
    values: Mapping[str, Any]

    @classmethod
    def of(cls, model: str) -> "ModelConfig | None":
        """That of a folder, of a name on the hub, or beside a file. None if there is none."""
        path = Path(model)
        try:
            if not path.exists():
                from huggingface_hub import hf_hub_download

                path = Path(hf_hub_download(model, _FILE))
            return cls(json.loads(((path if path.is_dir() else path.parent) / _FILE).read_bytes()))
        except (ImportError, OSError, ValueError):
            return None

    @property
    def generates(self) -> bool:
        return any(name.endswith(_GENERATING) for name in self.values.get("architectures") or ())

    @property
    def windows(self) -> dict[str, int]:
        """The lengths beyond which it works in another way, and that a prompt may exceed."""
        found = {key: x for key, x in _settings(self._text) if _WINDOW.fullmatch(key)}
        if self._text.get("use_sliding_window") is False:
            found.pop("sliding_window", None)
        most = self._first(_POSITIONS)
        return {key: x for key, x in found.items() if x > 0 and (not most or x < most)}

    @property
    def most_tokens(self) -> int | None:
        return self._first(_POSITIONS) or None

    def bytes_per_token(self, layers: int | None) -> int:
        """About how much a recording in float32 grows by."""
        inner = _TENSORS_IN_LAYER * self._first(_WIDTH) * (layers or self._first(_LAYERS))
        return 4 * (inner + self._first(("vocab_size",)))

    def with_first_layers(self, layers: int) -> dict[str, Any]:
        """The settings that change. A list with a value for each layer is cut too."""
        own, count = self._text, self._first(_LAYERS)
        check_layers(layers, count)
        changed: dict[str, Any] = {key: layers for key in _LAYERS if key in own}
        changed |= {k: x[:layers] for k, x in own.items() if _is_by_layer(k, x, count)}
        return changed if own is self.values else {"text_config": {**own, **changed}}

    @property
    def _text(self) -> Mapping[str, Any]:
        text: Mapping[str, Any] = self.values.get("text_config") or self.values
        return text

    def _first(self, keys: tuple[str, ...]) -> int:
        return next((self._text[key] for key in keys if type(self._text.get(key)) is int), 0)


def check_layers(wanted: int, count: int) -> None:
    if not count:
        raise TracediffError("the model does not say how many layers it has. Leave out --layers.")
    if wanted > count:
        raise TracediffError(f"--layers is {wanted}, but the model has only {count}.")


def _is_by_layer(key: str, value: object, count: int) -> bool:
    is_other = key == "architectures" or key.endswith("_token_id")
    return isinstance(value, list) and len(value) == count and not is_other


def _settings(values: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _settings(value)
        elif type(value) is int:
            yield key, value

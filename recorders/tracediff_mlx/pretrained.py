"""Loads a pretrained model with mlx-lm."""

import os
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from transformers import AutoTokenizer

from tracediff.recorder import Batch, Forward, PretrainedRun, TracediffError, check_layers, unknown

_FILES = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja"]


def load(run: PretrainedRun) -> Forward:
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    if run.device is not None:
        if run.device not in ("cpu", "gpu"):
            raise unknown("MLX device", run.device, ["cpu", "gpu"])
        mx.set_default_device(getattr(mx, run.device))
    folder = Path(run.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(run.model, allow_patterns=_FILES))
    model = load_model(folder, lazy=True)
    # It keeps every layer's place, since a model may look for a later layer's mask there.
    empty_cache = make_prompt_cache(model)
    if run.layers:
        check_layers(run.layers, len(model.layers))
        del model.layers[run.layers :]
        if len(model.layers) != run.layers:
            raise TracediffError(f"mlx-lm cannot shorten {run.model}. Leave out --layers.")
    model.set_dtype(getattr(mx, run.dtype))
    mx.eval(model.parameters())
    batches = list(run.batches(AutoTokenizer.from_pretrained(folder).encode(run.prompt)))
    can_pad = all(type(x) in (KVCache, RotatingKVCache) for x in empty_cache)

    def forward() -> None:
        for batch in batches:
            is_whole = can_pad or not batch.pads_left
            for part in [batch] if is_whole else batch.apart("this model's cache has no mask"):
                is_cached = part.generate or part.pads_left or run.layers
                _run(model, part, deepcopy(empty_cache) if is_cached else None)

    return forward


def _run(model: Any, batch: Batch, cache: list[Any] | None) -> None:
    tokens = mx.array(batch.tokens, mx.int32)
    if cache and batch.pads_left:
        cache = [layer.merge([layer] * len(batch.rows)) for layer in cache]
        for layer in cache:
            layer.prepare(left_padding=(1 - batch.mask).sum(-1).tolist())
    logits = model(tokens, cache=cache)
    for _ in range(batch.generate):
        logits = model(logits[:, -1:].argmax(-1).astype(tokens.dtype), cache=cache)
    mx.eval(logits)


def load_model(folder: Path, *, lazy: bool = False) -> Any:
    return utils.load_model(folder, lazy=lazy, get_model_classes=_prefix_tolerant_classes)[0]


def _prefix_tolerant_classes(config: dict[str, Any]) -> tuple[type, type]:
    """A checkpoint saved with a head has a prefix on its keys, which mlx-lm may not expect."""
    model_class, arguments_class = utils._get_classes(config)

    clean = getattr(model_class, "sanitize", lambda _, weights: weights)

    def cleaned(model: Any, weights: dict[str, Any], prefix: str) -> dict[str, Any]:
        return dict(clean(model, {key.removeprefix(prefix): w for key, w in weights.items()}))

    def fits(weights: dict[str, Any], prefix: str) -> bool:
        model = model_class(arguments_class.from_dict(config))  # Cleaning may change a model.
        return (
            cleaned(model, weights, prefix).keys() >= dict(tree_flatten(model.parameters())).keys()
        )

    def sanitize(model: Any, weights: dict[str, Any]) -> Any:
        prefixes = ["", *sorted({key.partition(".")[0] + "." for key in weights})]
        return cleaned(model, weights, next(filter(partial(fits, weights), prefixes), ""))

    return type(model_class.__name__, (model_class,), {"sanitize": sanitize}), arguments_class

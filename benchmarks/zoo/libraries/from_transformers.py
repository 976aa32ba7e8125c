"""The models of transformers, by the name of their class."""

import inspect
import re
from collections.abc import Collection, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from benchmarks.zoo.libraries.recipe import BATCH, Inputs, Recipe
from benchmarks.zoo.libraries.shrinking import IMAGE_SIDE, shrunk

_TASKS = {
    "text": r"CAUSAL_LM|MASKED_LM",
    "seq2seq": r"SEQ_TO_SEQ_CAUSAL_LM",
    "audio": r"AUDIO_CLASSIFICATION|CTC|SPEECH_SEQ_2_SEQ",
    "vision": r"IMAGE|(IMAGE|VIDEO)_CLASSIFICATION|DEPTH_ESTIMATION|SEMANTIC_SEGMENTATION",
    "detection": r"OBJECT_DETECTION|UNIVERSAL_SEGMENTATION",
    "multimodal": r"ZERO_SHOT_IMAGE_CLASSIFICATION|IMAGE_TEXT_TO_TEXT|VISUAL_QUESTION_ANSWERING",
}
_MODEL_TYPES = {
    "series": r"time_series|timesfm|^informer|autoformer|patchts",
    "state-space": r"amba|rwkv|xlstm|recurrent|qwen3_next",
}
"""The families that no task of the library picks out."""
_TOKENS = 12
_HORIZON = 8
_TOKENS_OF_AN_IMAGE = (1, 4, 16, 17)


def names(family: str) -> list[str]:
    found = []
    if family in _MODEL_TYPES:
        for model_type, classes in modeling_auto.MODEL_MAPPING_NAMES.items():
            if re.search(_MODEL_TYPES[family], model_type):
                found.append(classes)
    else:
        for title, mapping in vars(modeling_auto).items():
            if re.fullmatch(f"MODEL_FOR_({_TASKS[family]})_MAPPING_NAMES", title):
                found += mapping.values()
    return sorted({classes if isinstance(classes, str) else classes[0] for classes in found})


def recipes(name: str, folder: Path) -> Iterator[Recipe]:
    model_class = getattr(transformers, name)
    config = model_class.config_class()
    _shrink(config)
    arguments = inspect.signature(model_class.forward).parameters
    yield Recipe(partial(_build, model_class, config), _guesses(config, arguments))


def _build(model_class: type[PreTrainedModel], config: Any) -> Any:
    return model_class._from_config(deepcopy(config), attn_implementation="eager")


def _parts(config: Any) -> list[Any]:
    return [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]


def _shrink(config: Any) -> None:
    """It writes past the config's own checks, which would refuse one change without the next."""
    for part in _parts(config):
        _shrink(part)
    settings = vars(config)
    depth = settings.get("num_hidden_layers")
    for name, value in settings.items():
        if "type" in name and isinstance(value, list) and len(value) == depth:
            settings[name] = [value[0], value[-1]]
        elif name in ("use_cache", "apply_spec_augment"):
            settings[name] = False
        elif name in ("prediction_length", "context_length") and value is None:
            settings[name] = _HORIZON
    settings.update(shrunk(settings))
    if isinstance(settings.get("backbone"), str):
        settings["backbone"] = "test_resnet"


def _size(config: Any, *names: str, default: int) -> int:
    """The first of these settings that the config or one of its parts has."""
    for name in names:
        for part in (config, *_parts(config)):
            if isinstance(value := vars(part).get(name), int):
                return value
    return default


def _guesses(config: Any, arguments: Collection[str]) -> list[Inputs]:
    tokens = torch.randint(4, 30, (BATCH, _TOKENS))
    others = _other_inputs(config, arguments, tokens)
    signals = _signals(config, arguments) or [{}]
    guesses = [signal | others for signal in signals]
    image_token = _size(config, "image_token_id", "image_token_index", default=0)
    if image_token and "input_ids" in arguments:
        for count in _TOKENS_OF_AN_IMAGE:
            places = torch.full((BATCH, count), image_token)
            prompt = torch.cat([tokens[:, :2], places, tokens[:, 2:]], dim=1)
            guesses.append(signals[0] | {"input_ids": prompt})
    return guesses


def _history(config: Any) -> int:
    lags: list[int] = getattr(config, "lags_sequence", [0])
    return _size(config, "context_length", default=64) + max(lags)


def _signals(config: Any, arguments: Collection[str]) -> list[Inputs]:
    """Images, sound or series, in each shape that some model wants."""
    size = partial(_size, config)
    side = size("image_size", default=IMAGE_SIDE)
    bins = size(
        "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80
    )
    frames = 2 * size("max_source_positions", default=24)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "pixel_values": [
            (size("num_channels", default=3), side, side),
            (size("num_frames", default=4), 3, side, side),
        ],
        "input_values": [(4000,), (size("max_length", default=64), bins)],
        "input_features": [(48, bins), (bins, 48), (bins, frames)],
        "past_values": [(_history(config),), (_history(config), 1)],
    }
    return [
        {name: torch.randn(BATCH, *shape)}
        for name in shapes
        if name in arguments
        for shape in shapes[name]
    ]


def _other_inputs(config: Any, arguments: Collection[str], tokens: Any) -> Inputs:
    inputs: Inputs = {}
    if "input_ids" in arguments:
        mask = torch.ones_like(tokens)
        mask[1, -3:] = 0
        inputs.update(input_ids=tokens, attention_mask=mask)
    if "decoder_input_ids" in arguments:
        inputs.update(decoder_input_ids=torch.randint(4, 30, (BATCH, 7)))
    if "past_time_features" in arguments:
        inputs.update(
            past_time_features=torch.zeros(BATCH, _history(config), 0),
            past_observed_mask=torch.ones(BATCH, _history(config)),
            future_values=torch.randn(BATCH, _HORIZON),
            future_time_features=torch.zeros(BATCH, _HORIZON, 0),
        )
    if "past_values_padding" in arguments:
        inputs.update(
            past_values_padding=torch.zeros(BATCH, _history(config), dtype=torch.long),
            freq=torch.zeros(BATCH, 1, dtype=torch.long),
        )
    return inputs

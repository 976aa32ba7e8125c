"""Pretrained models of other kinds, in transformers. Real weights are worse conditioned."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.ports.decoders import PROMPT
from benchmarks.ports.port import Port

MODELS: Mapping[str, tuple[str, str]] = {
    "gpt2-124m": ("openai-community/gpt2", "AutoModelForCausalLM"),
    "t5": ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "dinov2": ("facebook/dinov2-small", "AutoModel"),
    "flan-t5": ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
    "bert": ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
    "whisper": ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "AutoModelForCTC"),
}


def in_torch(name: str, dtype: str, attention: str | None = None) -> Port:
    source, loader = MODELS[name]
    torch.manual_seed(0)  # For any weight that the checkpoint lacks.
    model = getattr(transformers, loader).from_pretrained(
        source, dtype=torch.float32, attn_implementation=attention
    )
    precision = getattr(torch, dtype)
    model.to(precision)
    inputs = {k: v.to(precision) if v.is_floating_point() else v for k, v in _inputs(model).items()}
    return Port(model.eval(), torch.no_grad()(lambda: model(**inputs)))


def _inputs(model: Any) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    if model.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
        inputs["input_ids"] = torch.tensor([tokenizer.encode(PROMPT)])
    elif model.main_input_name == "pixel_values":
        inputs["pixel_values"] = _smooth_noise((1, 3, 112, 112))
    elif model.main_input_name == "input_features":
        inputs["input_features"] = 0.5 * _smooth_noise((1, 80, 3000))
    else:
        inputs["input_values"] = _smooth_noise((1, 8000))
    if model.config.is_encoder_decoder:
        start = model.config.decoder_start_token_id
        inputs["decoder_input_ids"] = torch.tensor([[start, 366, 8, 1013, 47, 306]])
    return inputs


def _smooth_noise(shape: tuple[int, ...]) -> Any:
    """Like a picture or a sound, it has most of its power at low frequencies."""
    values = np.random.default_rng(0).standard_normal(shape)
    for axis in range(max(len(shape) - 2, 1), len(shape)):
        values = np.sum([np.roll(values, shift, axis) for shift in range(8)], axis=0)
    return torch.tensor(values / values.std(), dtype=torch.float32)

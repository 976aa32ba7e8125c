"""Runs a text model's ONNX file, from a path or from the Hugging Face hub."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime as ort
import transformers

from tracediff.recorder import (
    Array,
    Batch,
    Forward,
    PretrainedRun,
    TracediffError,
    folder_until_exit,
    listed,
)
from tracediff_onnx.shortening import with_first_layers
from tracediff_onnx.values import dtype_of

_FILES = {"float32": "model.onnx", "float16": "model_fp16.onnx"}
_PAST, _PRESENT = "past_key_values", "present"


def load(run: PretrainedRun) -> Forward:
    file, home = _located(run)
    batches = list(run.batches(transformers.AutoTokenizer.from_pretrained(home).encode(run.prompt)))
    if run.layers:
        file = with_first_layers(file, run.layers, folder_until_exit())
    device, _, number = (run.device or "cpu").partition(":")
    available = ort.get_available_providers()
    providers = [name for name in available if name.lower() == f"{device}executionprovider"]
    if not providers:
        raise TracediffError(
            f"this ONNX Runtime has no provider for {device!r}, only {listed(available)}. "
            "Give the first word of one as --device."
        )
    options = [{"device_id": number} if number else {}]
    options[0] |= {"use_tf32": "0"} if device == "cuda" else {}
    session = ort.InferenceSession(file, providers=providers, provider_options=options)
    names = [output.name for output in session.get_outputs()]
    if run.generate and "logits" not in names:
        raise TracediffError(f"{file} has no logits to generate from. Leave out --generate.")

    def forward() -> None:
        for batch in batches:
            obstacle = _obstacle_to_padding(session.get_inputs(), batch)
            for part in batch.apart(obstacle) if obstacle else [batch]:
                _run(session, names, part)

    return forward


def _obstacle_to_padding(inputs: list[Any], batch: Batch) -> str | None:
    needed = ["attention_mask", *["position_ids"] * batch.pads_left]
    if lacking := set(needed) - {given.name for given in inputs}:
        return f"the graph takes no {min(lacking)}"
    is_fixed = any(
        isinstance(size, int)
        for given in inputs
        for size in given.shape[:1]
        if len(given.shape) > 1
    )
    return "the graph's batch has one size" if is_fixed else None


def _run(session: Any, names: list[str], batch: Batch) -> None:
    results = dict[str, Array]()
    for _ in range(batch.generate + 1):
        if results:
            batch = replace(batch, rows=[[*batch.rows[0], int(results["logits"][0, -1].argmax())]])
        feeds = _feeds(session.get_inputs(), batch, results)
        results = dict(zip(names, session.run(names, feeds), strict=True))


def _located(run: PretrainedRun) -> tuple[Path, str]:
    """The file, and the folder or the name that has its tokenizer."""
    path = Path(run.model)
    if path.suffix == ".onnx":
        if not path.is_file():
            raise TracediffError(f"there is no file at {path}. Check --model.")
        homes = (x for x in path.absolute().parents[:2] if (x / "tokenizer_config.json").exists())
        if (home := next(homes, None)) is None:
            raise TracediffError(
                f"there is no tokenizer beside {path}. Save one there with `save_pretrained`, or "
                "record a script that feeds the model."
            )
        return path, str(home)
    if run.dtype not in _FILES:
        raise TracediffError(f"for {run.dtype}, give the .onnx file itself as --model.")
    places = [_FILES[run.dtype], f"onnx/{_FILES[run.dtype]}"]
    if not path.is_dir():
        patterns = [f"{place}*" for place in places]  # With the weights that lie beside it.
        path = Path(huggingface_hub.snapshot_download(run.model, allow_patterns=patterns))
    if (file := next((path / place for place in places if (path / place).exists()), None)) is None:
        raise TracediffError(f"{run.model} has no {places[0]}. Give an .onnx file as --model.")
    return file, run.model


def _feeds(inputs: list[Any], batch: Batch, results: dict[str, Array]) -> dict[str, Array]:
    has_cache = bool(results) and any(given.name.startswith(_PAST) for given in inputs)
    new = np.s_[:, -1:] if has_cache else np.s_[:, :]
    known = {
        "input_ids": batch.tokens[new],
        "attention_mask": batch.mask,
        "token_type_ids": 0 * batch.tokens[new],
        "position_ids": batch.positions[new],
        "use_cache_branch": [has_cache],
    }
    feeds = {}
    for given in inputs:
        dtype = dtype_of(given.type)
        if given.name in known:
            feeds[given.name] = np.array(known[given.name], dtype)
        elif given.name.startswith(_PAST) and has_cache:
            feeds[given.name] = results[given.name.replace(_PAST, _PRESENT)]
        elif given.name.startswith(_PAST):
            sizes = [size if isinstance(size, int) else 0 for size in given.shape[1:]]
            feeds[given.name] = np.zeros((len(batch.rows), *sizes), dtype)
        else:
            raise TracediffError(
                f"the model takes {given.name}, which a prompt does not give. "
                "Record a script that feeds it."
            )
    return feeds

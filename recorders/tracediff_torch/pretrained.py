"""Loads a pretrained model with transformers."""

import inspect
from typing import Any

import torch
import transformers

from tracediff.recorder import Batch, Forward, ModelConfig, PretrainedRun, TracediffError
from tracediff_torch.precision import use_true_float32

# The name depends on the model, and on the version of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def load(run: PretrainedRun) -> Forward:
    transformers.logging.disable_progress_bar()
    use_true_float32()
    config = transformers.AutoConfig.from_pretrained(run.model)
    if run.layers:
        config = _with_first_layers(config, run.layers)
    saved_as = (getattr(transformers, name, None) for name in config.architectures or ())
    model_class = next(filter(None, saved_as), transformers.AutoModelForCausalLM)
    model = model_class.from_pretrained(run.model, config=config, dtype=getattr(torch, run.dtype))
    model = model.to(run.device or "cpu").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    batches = list(run.batches(tokenizer.encode(run.prompt)))
    if run.generate and not model.can_generate():
        raise TracediffError(
            f"{run.model} is a {type(model).__name__}, which generates no text. "
            "Leave out --generate."
        )

    def forward() -> None:
        with torch.no_grad():
            for batch in batches:
                _run(model, batch)

    return forward


def _with_first_layers(config: Any, layers: int) -> Any:
    transformers.logging.set_verbosity_error()  # Or it lists each weight that is left out.
    own = config.to_dict()
    return type(config).from_dict(own | ModelConfig(own).with_first_layers(layers))


def _run(model: Any, batch: Batch) -> None:
    given = {"input_ids": batch.tokens}
    if len(batch.rows) > 1:
        given["attention_mask"] = batch.mask
        if batch.pads_left and "position_ids" in inspect.signature(model.forward).parameters:
            given["position_ids"] = batch.positions
    tensors = {name: torch.tensor(x, device=model.device) for name, x in given.items()}
    result = model(**tensors, **({"use_cache": True} if batch.generate else {}))
    for _ in range(batch.generate):
        token = result.logits[:, -1:].argmax(-1)
        name = next(name for name in _CACHE_NAMES if name in result)
        result = model(input_ids=token, use_cache=True, **{name: result[name]})

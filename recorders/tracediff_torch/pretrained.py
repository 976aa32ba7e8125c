"""Loads a pretrained model with transformers."""

import torch
import transformers

from tracediff.capture.pretrained import Forward, PretrainedRun, checked_prompt


def load(run: PretrainedRun) -> Forward:
    config = transformers.AutoConfig.from_pretrained(run.model)
    saved_as = (getattr(transformers, name, None) for name in config.architectures or ())
    model_class = next(filter(None, saved_as), transformers.AutoModelForCausalLM)
    model = model_class.from_pretrained(run.model, dtype=getattr(torch, run.dtype))
    model = model.to(run.device or "cpu").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    tokens = torch.tensor([checked_prompt(tokenizer.encode(run.prompt))], device=model.device)

    def forward() -> object:
        with torch.no_grad():
            return model(input_ids=tokens)

    return forward

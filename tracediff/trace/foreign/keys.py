"""Infers a stage from the key that a tensor was saved under."""

import re
from collections.abc import Sequence

from tracediff.trace.stages import Stage

# The first that matches wins: `exp_avg/fc.weight` is optimizer state, though it names a weight.
_WORDS = {
    Stage.OPTIMIZER: "optimizer|opt_state|exp_avg|exp_avg_sq|momentum_buffer|steps?$",
    Stage.GRADIENTS: "gradients?|grads?",
    Stage.UPDATES: "^updates",
    Stage.PARAMETERS: (
        "parameters?|params?|weight|(?<!attn_)(?<!attention_)weights|bias(es)?|kernel|embedding$"
        "|scales?$|running_(mean|var)|num_batches_tracked"
    ),
    Stage.LOSS: "loss(es)?|history",
    Stage.LOGITS: "logits?|predictions?|^outputs?$",
    Stage.INPUTS: (
        "^inputs?(?!_(layer_?)?norm)|input_ids|attention_mask|token_type_ids|pixel_values|labels"
        "|targets"
    ),
    Stage.ACTIVATIONS: "activations?|hidden(_states?)?|outputs?$|(attn|attention)_weights",
}
_PATTERNS = {stage: re.compile(rf"(?<![a-z])({words})(?![a-z])") for stage, words in _WORDS.items()}


def stages_of(keys: Sequence[str], *, checkpoint: bool) -> list[Stage]:
    """In a checkpoint, or among mostly parameters, a key that says nothing is a parameter too."""
    found = [_stage_of(key.lower()) for key in keys]
    checkpoint = checkpoint or 2 * found.count(Stage.PARAMETERS) >= len(keys)
    return [stage or (Stage.PARAMETERS if checkpoint else Stage.ACTIVATIONS) for stage in found]


def _stage_of(key: str) -> Stage | None:
    # `activations/fc.bias_add` has been given its stage, whatever the rest of it says.
    group = re.split("[/.]", key)[0]
    if group in _WORDS and "exp_avg" not in key:
        return Stage(group)
    return next((stage for stage, pattern in _PATTERNS.items() if pattern.search(key)), None)

"""Makes a model's settings small, going by their names alone."""

import re
from collections.abc import Mapping
from typing import Any

IMAGE_SIDE = 64
WIDTH = 32
_CEILINGS = (
    # Randomness in training
    (r".*drop(out|_path|_connect)?(_rate|_prob|_p)?|.*_dropout_.*", 0),
    (r".*jitter.*|mask_\w+_prob|num_denoising", 0),
    # Counts
    (r"(.*_)?(layers|n_layer|blocks|depths?|layers_per_block)", 2),
    (r"(.*_)?(heads?|heads_kv)", 2),
    (r"num_experts_per_tok|top_k|topk_group|n_groups?|num_groups", 2),
    (r"(.*_)?experts|norm_num_groups", 4),
    (r"num_queries|chunk_size", 16),
    # Widths
    (r"(.*_)?head_(dim|size)|d_kv|d_head|state_size|d_state|.*_rank", 16),
    (r".*(intermediate|ffn|feedforward|mlp|inner).*(size|dim)|d_ff|d_inner", 2 * WIDTH),
    (r".*(hidden|embed|embedding|proj|projection)_?(sizes?|dims?)", WIDTH),
    (r"(.*_)?dims?|d_model|n_embd|.*_channels", WIDTH),
    # Inputs
    (r".*vocab_size.*", 128),
    (r".*_token_(id|index)", 3),
    (r"(image|img)_size", IMAGE_SIDE),
    (r"sample_size", 16),
)
"""The most that a setting may be. The first pattern that matches its name counts."""


def shrunk(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The new values of those settings that have a ceiling."""
    changes = {}
    for name, value in settings.items():
        for pattern, ceiling in _CEILINGS:
            if re.fullmatch(pattern, name):
                changes[name] = _capped(value, ceiling)
                break
    return changes


def _capped(value: Any, ceiling: int) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_capped(item, ceiling) for item in value)
    if type(value) is int:
        return min(value, ceiling)
    if type(value) is float and ceiling == 0:
        return 0.0
    return value

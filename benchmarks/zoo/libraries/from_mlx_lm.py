"""The decoders that both transformers and mlx-lm have, by their model type.

MLX is imported only by processes that fork no others, because a fork would lose its threads.
"""

import json
import re
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers.modeling_utils  # noqa: F401  So that no fork need import it.
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from benchmarks.zoo.cases import CHECKPOINT
from benchmarks.zoo.forking import value_from_fork
from benchmarks.zoo.libraries.recipe import BATCH, Recipe, check_size
from benchmarks.zoo.libraries.shrinking import shrunk

_LAYERS = 4
_OTHER_SIZES = r".*(expert|moe_|_rank|head_dim|_group|rotary_dim).*"
"""The settings that `decoders.small_config` leaves large."""


def names(family: str) -> list[str]:
    package = find_spec("mlx_lm")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("No module named 'mlx_lm'", name="mlx_lm")
    ported = {file.stem for file in Path(package.origin).with_name("models").glob("*.py")}
    return sorted(ported.intersection(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))


def recipes(name: str, folder: Path) -> Iterator[Recipe]:
    """There is no padding, for mlx-lm takes no mask."""
    checkpoint = folder / CHECKPOINT
    value_from_fork(partial(_write_checkpoint, name, checkpoint))
    inputs = {"input_ids": torch.randint(4, 100, (BATCH, 12))}
    yield Recipe(partial(_build, checkpoint), [inputs], has_own_weights=True)


def _write_checkpoint(name: str, checkpoint: Path) -> None:
    from benchmarks.ports import decoders
    from benchmarks.unseen import architectures

    if name in architectures.ARCHITECTURES:
        architectures.checkpoint_of(name, checkpoint)
        return
    settings = {}
    if name not in decoders.ARCHITECTURES:
        sizes = shrunk(AutoConfig.for_model(name).to_dict())
        settings = {key: size for key, size in sizes.items() if re.fullmatch(_OTHER_SIZES, key)}
    config = decoders.small_config(name, _LAYERS, **settings)
    check_size(partial(AutoModelForCausalLM.from_config, config))
    decoders.random_checkpoint(checkpoint, name, layers=_LAYERS, **settings)
    _add_implied_settings(checkpoint / "config.json")


def _add_implied_settings(file: Path) -> None:
    """Some models of mlx-lm require settings that transformers leaves out."""
    config = json.loads(file.read_text())
    if (config.get("rope_parameters") or {}).get("rope_type") == "default":
        config.setdefault("rope_scaling", None)
    if "hidden_size" in config and "num_attention_heads" in config:
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    file.write_text(json.dumps(config))


def _build(checkpoint: Path) -> Any:
    model = AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, attn_implementation="eager"
    )
    model.config.use_cache = False
    return model

"""The denoisers and autoencoders of diffusers, by the name of their class."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import diffusers.models.modeling_utils  # Every model needs it, so no fork need import it again.
import torch

from benchmarks.zoo.libraries.recipe import BATCH, Inputs, Recipe
from benchmarks.zoo.libraries.shrinking import WIDTH, shrunk

_MODEL = r"Autoencoder\w*|\w*(Transformer\dD|UNet\w*|VQ|DiT)Model"
_ROTARY_AXES = (4, 6, 6)
"""They add up to the size of a shrunken head."""
_USUALLY_NEEDED = ("timestep", "encoder_hidden_states", "pooled_projections")
"""Most models cannot do without these, although they give them a default."""
_PROMPT_LENGTH = 7


def names(family: str) -> list[str]:
    return sorted(name for name in dir(diffusers) if re.fullmatch(_MODEL, name))


def recipes(name: str, folder: Path) -> Iterator[Recipe]:
    model_class = getattr(diffusers, name)
    settings = _small_settings(model_class)
    channels = settings.get("in_channels") or settings.get("audio_channels") or 3
    yield Recipe(partial(model_class, **settings), _guesses(model_class, channels))


def _small_settings(model_class: Any) -> dict[str, Any]:
    parameters = inspect.signature(model_class.__init__).parameters.values()
    settings = {x.name: x.default for x in parameters if x.default is not x.empty}
    settings |= shrunk(settings)
    for name, value in settings.items():
        has_three = isinstance(value, list | tuple) and len(value) == len(_ROTARY_AXES)
        if has_three and re.search("axes_dim|rope_dim", name):
            settings[name] = _ROTARY_AXES
    return settings


def _guesses(model_class: Any, channels: int) -> list[Inputs]:
    _, sample, *others = inspect.signature(model_class.forward).parameters.values()
    needed, every = {}, {}
    for parameter in others:
        if (value := _condition(parameter.name)) is None:
            continue
        every[parameter.name] = value
        if parameter.default is parameter.empty or parameter.name in _USUALLY_NEEDED:
            needed[parameter.name] = value
    images = [(channels, 16, 16), (channels, 32, 32)]
    videos = [(channels, 5, 16, 16), (5, channels, 16, 16)]
    sequences = [(16, channels), (channels, 2048)]
    return [
        {sample.name: torch.randn(BATCH, *shape), **conditions}
        for conditions in (needed, every)
        for shape in (*images, *videos, *sequences)
    ]


def _condition(name: str) -> Any:
    """A value for the argument of that name, or None if the name is not known."""
    if name in ("timestep", "timesteps", "guidance"):
        return torch.linspace(16, 896, BATCH)
    if name == "class_labels":
        return torch.arange(BATCH)
    if name.startswith("encoder") and "mask" in name:
        return torch.ones(BATCH, _PROMPT_LENGTH)
    if name.startswith("encoder_hidden_states") or name == "context":
        return torch.randn(BATCH, _PROMPT_LENGTH, WIDTH)
    if name.startswith("pooled"):
        return torch.randn(BATCH, WIDTH)
    if name.endswith("_size") or name == "crop_coords":
        return torch.full((BATCH, 2), 16.0)
    return None

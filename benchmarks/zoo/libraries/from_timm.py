"""The image models of timm. An architecture is one of its modules, such as `convnext`."""

import random
import re
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import timm
import torch

from benchmarks.zoo.libraries.recipe import BATCH, Recipe
from benchmarks.zoo.libraries.shrinking import IMAGE_SIDE

_SMALL_VARIANT = r"test|atto|pico|nano|tiny|small|xs|_t$|_0\d\d|[a-z]0$"
_DEPTHS: tuple[dict[str, Any], ...] = (
    {"depth": 2, "embed_dim": 48, "num_heads": 2},
    {"depth": 2},
    {"depth": (1, 1, 1)},
    {"depths": (1, 1, 2, 1)},
    {"layers": (1, 1, 1, 1)},
    {},
)
_SIZES: tuple[dict[str, Any], ...] = ({"img_size": IMAGE_SIDE}, {})


def names(family: str) -> list[str]:
    return sorted(timm.list_modules())


def recipes(name: str, folder: Path) -> Iterator[Recipe]:
    """Each module has its own words for depth and size, and refuses the others."""
    variants = timm.list_models(module=name)
    small = [variant for variant in variants if re.search(_SMALL_VARIANT, variant)]
    create = partial(
        timm.create_model, random.choice(small or variants), num_classes=16, drop_path_rate=0.0
    )
    images = torch.randn(BATCH, 3, IMAGE_SIDE, IMAGE_SIDE)
    for depth, size in product(_DEPTHS, _SIZES):
        yield Recipe(partial(create, **depth, **size), [{"x": images}])

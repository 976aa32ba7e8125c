"""The families of architectures, and the order in which a seed draws from them."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Protocol, cast

from benchmarks.zoo.libraries.recipe import Recipe

IN_BOTH_FRAMEWORKS = "mlx-lm"


class Library(Protocol):
    """What each module `libraries.from_*` defines."""

    def names(self, family: str) -> list[str]: ...

    def recipes(self, name: str, folder: Path) -> Iterator[Recipe]: ...


@dataclass(frozen=True)
class Family:
    module: str
    weight: int
    """How often it is drawn, beside the others."""


FAMILIES = {
    "text": Family("from_transformers", 2),
    "seq2seq": Family("from_transformers", 1),
    "audio": Family("from_transformers", 1),
    "vision": Family("from_transformers", 2),
    "detection": Family("from_transformers", 1),
    "multimodal": Family("from_transformers", 2),
    "series": Family("from_transformers", 1),
    "state-space": Family("from_transformers", 1),
    IN_BOTH_FRAMEWORKS: Family("from_mlx_lm", 2),
    "timm": Family("from_timm", 3),
    "diffusers": Family("from_diffusers", 3),
}


@dataclass(frozen=True)
class Architecture:
    family: str
    name: str

    def __str__(self) -> str:
        return f"{self.family}:{self.name}"


def library_of(family: str) -> Library:
    """Imports the library, if this is its first use."""
    return cast(Library, import_module(f"benchmarks.zoo.libraries.{FAMILIES[family].module}"))


def names_in(family: str) -> list[str]:
    return library_of(family).names(family)


def drawn(seed: int, names: Callable[[str], list[str]] = names_in) -> Iterator[Architecture]:
    """Every architecture once, even if it is in two families."""
    generator = random.Random(seed)
    weights = {title: family.weight for title, family in FAMILIES.items()}
    seen: set[str] = set()
    while weights:
        [family] = generator.choices(list(weights), list(weights.values()))
        if left := [name for name in names(family) if name not in seen]:
            name = generator.choice(left)
            seen.add(name)
            yield Architecture(family, name)
        else:
            del weights[family]

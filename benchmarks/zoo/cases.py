"""A model with its weights and inputs, and the file that gives them to each side."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.zoo.libraries.recipe import Build, Inputs

CHECKPOINT = "checkpoint"
"""The folder beside a case's file from which mlx-lm loads the same weights."""


@dataclass(frozen=True)
class Case:
    model: Any
    inputs: Inputs


_preloaded: dict[Path, Case] = {}


def save(file: Path, build: Build, case: Case) -> None:
    """Many models cannot be pickled, so the file holds a way to build one."""
    torch.save({"build": build, "weights": case.model.state_dict(), "inputs": case.inputs}, file)


def preload(file: Path) -> Case:
    """Loads a case for this process's forks, each of which then has a copy for nothing."""
    _preloaded[file] = load(file)
    return _preloaded[file]


def load(file: Path) -> Case:
    """The caller may change the case, so a preloaded one is given out only once."""
    if file in _preloaded:
        return _preloaded.pop(file)
    saved = torch.load(file, weights_only=False)
    torch.manual_seed(0)  # For random buffers that are not among the weights.
    model = saved["build"]()
    model.load_state_dict(saved["weights"])
    return Case(model.eval(), saved["inputs"])


def load_inputs(file: Path) -> Inputs:
    inputs: Inputs = torch.load(file, weights_only=False)["inputs"]
    return inputs

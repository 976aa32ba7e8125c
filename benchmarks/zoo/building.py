"""Turns an architecture into a case: a tiny model with random weights, and inputs that it takes."""

import random
from pathlib import Path
from typing import Any

import torch

from benchmarks.zoo import cases
from benchmarks.zoo.architectures import Architecture, library_of
from benchmarks.zoo.libraries.recipe import Inputs, Recipe, check_size
from benchmarks.zoo.programs import float_tensors

_CALIBRATION_BATCHES = 4


def write_case(architecture: Architecture, seed: int, file: Path) -> None:
    """Follows the first recipe that works. If none does, it raises the last one's error."""
    random.seed(f"{seed} {architecture}")
    torch.manual_seed(random.getrandbits(32))
    problem: Exception = ValueError("there is no recipe")
    for recipe in library_of(architecture.family).recipes(architecture.name, file.parent):
        try:
            with torch.no_grad():
                case = _case_of(recipe)
        except Exception as error:
            problem = error
        else:
            cases.save(file, recipe.build, case)
            return
    raise problem


def _case_of(recipe: Recipe) -> cases.Case:
    if not recipe.has_own_weights:
        check_size(recipe.build)
    model = recipe.build().eval()
    inputs = _accepted(model, recipe)
    if not recipe.has_own_weights:
        _randomise(model, rescales=random.random() < 0.5)
        _calibrate_batch_norms(model, inputs)
    outputs = float_tensors(model(**inputs))
    if not outputs or not all(output.isfinite().all() for output in outputs):
        raise ValueError("it gives no finite outputs")
    return cases.Case(model, inputs)


def _accepted(model: Any, recipe: Recipe) -> Inputs:
    problems = []
    for inputs in recipe.guesses:
        try:
            model(**inputs)
        except Exception as problem:
            problems.append(problem)
        else:
            return inputs
    raise problems[0]


def _randomise(model: Any, *, rescales: bool) -> None:
    """Leaves no weight constant, since a gate of zero would hide all that is behind it.

    If it `rescales`, each layer gets a gain near 1 in place of the library's initial weights.
    """
    for name, weight in model.named_parameters():
        if not (weight.is_floating_point() and weight.numel()):
            continue
        is_matrix = weight.ndim > 1 and name.endswith("weight")
        if is_matrix and (rescales or not weight.any()):
            fan_in = weight.numel() / len(weight)
            weight.normal_(std=fan_in**-0.5)
        elif weight.min() == weight.max():
            weight.add_(torch.randn_like(weight), alpha=0.1)


def _calibrate_batch_norms(model: Any, inputs: Inputs) -> None:
    """Gives them the statistics of what reaches them, as training would have."""
    norms = [x for x in model.modules() if isinstance(x, torch.nn.modules.batchnorm._BatchNorm)]
    if not norms:
        return
    for norm in norms:
        norm.train()
        norm.momentum = None  # A plain average, which after one batch is that batch's.
    model(**{name: _larger_batch(value) for name, value in inputs.items()})
    model.eval()


def _larger_batch(value: Any) -> Any:
    batch = torch.cat([value] * _CALIBRATION_BATCHES)
    is_signal = value.is_floating_point() and value.ndim > 2
    return torch.randn_like(batch) if is_signal else batch

"""Faults that can be planted in one module of any PyTorch model."""

import re
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

_FACTORS = {"scale-1.01": 1.01, "scale-1.05": 1.05}
CHANGES = (*_FACTORS, "activation", "eps")
_ACTIVATION = r"\w*(GELU|SiLU|ReLU)(Activation|Tanh)?"
_EPS_NAMES = ("eps", "variance_epsilon")
_WRONG_EPS = 1e-2


@dataclass(frozen=True)
class Fault:
    change: str
    """One of `CHANGES`."""
    module: str

    def __str__(self) -> str:
        return f"{self.change}:{self.module}"

    @classmethod
    def parse(cls, text: str) -> "Fault":
        change, _, module = text.partition(":")
        if change not in CHANGES or not module:
            raise ValueError(f"a fault is CHANGE:MODULE, with one of {', '.join(CHANGES)}")
        return cls(change, module)

    def plant(self, model: Any) -> None:
        module = model.get_submodule(self.module)
        if self.change == "activation":
            model.set_submodule(self.module, torch.nn.Mish())
        elif self.change == "eps":
            setattr(module, _eps_name(module), _WRONG_EPS)
        else:
            _scale_output(module, _FACTORS[self.change])

    def is_at(self, place: str, model: Any) -> bool:
        """Whether a report's place is the faulty module, by any of the names that it has."""
        path = re.split("[:#]", place)[0]
        modules = dict(model.named_modules(remove_duplicate=False))
        return modules.get(path) is modules[self.module]


def possible_faults(model: Any, change: str) -> list[Fault]:
    modules = model.named_modules()
    return [Fault(change, name) for name, module in modules if name and _suits(module, change)]


def _suits(module: Any, change: str) -> bool:
    if change == "activation":
        return bool(re.fullmatch(_ACTIVATION, type(module).__name__))
    if change == "eps":
        return bool(_eps_name(module))
    return not isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)


def _eps_name(module: Any) -> str:
    """The attribute that holds the module's eps, or nothing."""
    return next((name for name in _EPS_NAMES if hasattr(module, name)), "")


def _scale_output(module: Any, factor: float) -> None:
    """The module gets a class of the same name, as if its source had been edited."""
    original = type(module)

    @wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = original.forward(self, *args, **kwargs)
        if isinstance(output, tuple):
            return (output[0] * factor, *output[1:])
        return output * factor

    module.__class__ = type(original.__name__, (original,), {"forward": forward})

"""What a recorder for another framework imports. `docs/recorders.md` is the recipe."""

from tracediff.capture.checkup import DeviceCheck
from tracediff.capture.hooks.classes import hook_subclasses
from tracediff.capture.programs.pretrained import PretrainedRun
from tracediff.capture.recorder import Modules, Recorder, Tensors, UnreadableError
from tracediff.capture.session import Session
from tracediff.capture.tensors.leaves import Leaf, Weight
from tracediff.capture.training import State
from tracediff.trace.dtypes import HostTensor
from tracediff.trace.model import Role
from tracediff.trace.placement import Placement, Spread

__all__ = [
    "DeviceCheck",
    "HostTensor",
    "Leaf",
    "Modules",
    "Placement",
    "PretrainedRun",
    "Recorder",
    "Role",
    "Session",
    "Spread",
    "State",
    "Tensors",
    "UnreadableError",
    "Weight",
    "hook_subclasses",
]

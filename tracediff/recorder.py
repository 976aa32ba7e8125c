"""All that a recorder imports, the bundled ones too. `docs/recorders.md` is the recipe."""

from tracediff.capture.arrays import Arrays, Weighted
from tracediff.capture.calls.describe import called_from, frames, program_positions
from tracediff.capture.calls.dry_run import DryRun
from tracediff.capture.calls.models import walk, weights_in
from tracediff.capture.calls.place import Place
from tracediff.capture.checkup import HEAD, HIDDEN, INPUT, DeviceCheck, tiny_forward_in_numpy
from tracediff.capture.functional import FunctionalGradients
from tracediff.capture.graphs.model import Extract, GraphNode, GraphRun, Scope, Value
from tracediff.capture.hooks.classes import hook_subclasses
from tracediff.capture.hooks.guard import Guard
from tracediff.capture.hooks.patches import Patches
from tracediff.capture.injector import Replacements
from tracediff.capture.kernel import Kernel, kernel
from tracediff.capture.launch import Launch, name_of
from tracediff.capture.objects import is_a
from tracediff.capture.programs.launcher import check_script
from tracediff.capture.programs.model_config import ModelConfig, check_layers
from tracediff.capture.programs.pretrained import (
    Batch,
    Forward,
    PretrainedRun,
    checked_prompt,
    folder_until_exit,
)
from tracediff.capture.recorder import InputWatch, Modules, Recorder, Tensors, UnreadableError
from tracediff.capture.results.outlets import hook_saver
from tracediff.capture.session import Session
from tracediff.capture.tensors.leaves import Leaf, Weight, find_leaves
from tracediff.capture.tensors.products import measured_products, rounding_note
from tracediff.capture.tensors.quantized import Quantized
from tracediff.capture.training import State
from tracediff.capture.trials import Trial, trial_checks
from tracediff.errors import TracediffError, install_command, unknown
from tracediff.streams import warn
from tracediff.text import dotted, listed
from tracediff.trace.arrays import checksum, raw_bytes
from tracediff.trace.dtypes import Array, HostTensor, dtype_named
from tracediff.trace.foreign.pickle_files import SavedFile
from tracediff.trace.model import Role
from tracediff.trace.placement import Placement, Share, Spread
from tracediff.trace.quantized.formats import FORMATS, decoded_type

__all__ = [
    "FORMATS",
    "HEAD",
    "HIDDEN",
    "INPUT",
    "Array",
    "Arrays",
    "Batch",
    "DeviceCheck",
    "DryRun",
    "Extract",
    "Forward",
    "FunctionalGradients",
    "GraphNode",
    "GraphRun",
    "Guard",
    "HostTensor",
    "InputWatch",
    "Kernel",
    "Launch",
    "Leaf",
    "ModelConfig",
    "Modules",
    "Patches",
    "Place",
    "Placement",
    "PretrainedRun",
    "Quantized",
    "Recorder",
    "Replacements",
    "Role",
    "SavedFile",
    "Scope",
    "Session",
    "Share",
    "Spread",
    "State",
    "Tensors",
    "TracediffError",
    "Trial",
    "UnreadableError",
    "Value",
    "Weight",
    "Weighted",
    "called_from",
    "check_layers",
    "check_script",
    "checked_prompt",
    "checksum",
    "decoded_type",
    "dotted",
    "dtype_named",
    "find_leaves",
    "folder_until_exit",
    "frames",
    "hook_saver",
    "hook_subclasses",
    "install_command",
    "is_a",
    "kernel",
    "listed",
    "measured_products",
    "name_of",
    "program_positions",
    "raw_bytes",
    "rounding_note",
    "tiny_forward_in_numpy",
    "trial_checks",
    "unknown",
    "walk",
    "warn",
    "weights_in",
]

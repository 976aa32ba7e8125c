"""What must be set before any of the libraries is imported."""

import logging
import os
import sys
import warnings
from types import ModuleType

import torch

_META_KERNELS = "torchvision._meta_registrations"


def set_up_libraries() -> None:
    """Keeps them offline, quiet and on one thread, since a fork has no other threads."""
    os.environ.update(
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        HF_DEACTIVATE_ASYNC_LOAD="1",
        TRANSFORMERS_VERBOSITY="critical",
        DIFFUSERS_VERBOSITY="critical",
    )
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    # PyPI's torchvision cannot load its compiled operators into a CPU build of PyTorch. Only this
    # module of it needs them at import, and no model here needs this module.
    sys.modules.setdefault(_META_KERNELS, ModuleType(_META_KERNELS))

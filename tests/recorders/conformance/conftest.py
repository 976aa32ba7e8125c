"""Runs each test on every library, or on those that CONFORMANCE_LIBRARIES names."""

import os
from pkgutil import resolve_name

from tests.recorders.conformance.library import TrainingLibrary

_BUILT_IN = (
    "tests.recorders.libraries.for_torch:Torch",
    "tests.recorders.libraries.for_mlx:Mlx",
    "tests.recorders.libraries.for_linen:Linen",
    "tests.recorders.libraries.for_nnx:Nnx",
    "tests.recorders.libraries.for_equinox:Equinox",
)


def pytest_generate_tests(metafunc):
    names = os.environ.get("CONFORMANCE_LIBRARIES", "").split() or _BUILT_IN
    libraries = [resolve_name(name)() for name in names]
    trainers = [library for library in libraries if isinstance(library, TrainingLibrary)]
    if "optimizer" in metafunc.fixturenames:
        pairs = [(trainer, name) for trainer in trainers for name in trainer.optimizers]
        metafunc.parametrize(("trainer", "optimizer"), pairs, ids=_id)
    elif "trainer" in metafunc.fixturenames:
        metafunc.parametrize("trainer", trainers, ids=_id)
    else:
        metafunc.parametrize("library", libraries, ids=_id)


def _id(value):
    return value if isinstance(value, str) else type(value).__name__.lower()

import os
import sys
from contextlib import contextmanager

import pytest

from tracediff.trace import packs

# The tests send no usage reports.
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


@pytest.fixture
def unpacked(monkeypatch):
    """Small tensors get arrays of their own, as large ones do, and as all did before format 3."""
    monkeypatch.setattr(packs, "LARGEST_PACKED", -1)


@contextmanager
def process_restored():
    """`record` makes its process the script's, and many tests call it in their own."""
    before = list(sys.path), list(sys.argv), sys.modules["__main__"]
    yield
    sys.path[:], sys.argv[:], sys.modules["__main__"] = before
    if jax := sys.modules.get("jax"):  # An upcast replay sets this for the rest of its process.
        jax.config.update("jax_default_matmul_precision", os.getenv("JAX_DEFAULT_MATMUL_PRECISION"))


@pytest.fixture(autouse=True)
def restored_after_test():
    with process_restored():
        yield


@pytest.fixture(autouse=True, scope="module")
def restored_after_module():
    with process_restored():
        yield

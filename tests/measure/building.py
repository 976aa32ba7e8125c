"""Builds the C extension from today's source, so that no test depends on how it was installed."""

import os
import subprocess
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build(folder, **environment):
    """The built files, and what the build printed."""
    command = [sys.executable, "setup.py", "build_ext", "-b", folder, "-t", folder]
    run = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return list(folder.glob("tracediff/measure/_kernel*")), run.stderr


def built(folder, flags):
    files, printed = build(folder, CFLAGS=flags)
    assert files, printed
    return files[0]


def loaded(file):
    spec = spec_from_file_location("_kernel", file)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

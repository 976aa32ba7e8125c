import subprocess
import sys
from functools import partial
from textwrap import dedent

import pytest

from tests.capture.recordings import Recording, recording


@pytest.fixture
def record(tmp_path):
    return partial(recording, tmp_path)


@pytest.fixture
def run_script(tmp_path):
    """Runs `tracediff record` in a process of its own, on a script in a folder of its own."""

    def run(source, *arguments, before=("scripts/train.py",)):
        (tmp_path / "scripts").mkdir(exist_ok=True)
        (tmp_path / "scripts" / "train.py").write_text(dedent(source))
        command = [sys.executable, "-m", "tracediff", "record", "-o", "trace", *before, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        made = Recording(tmp_path / "trace")
        made.status, made.stdout, made.stderr = done.returncode, done.stdout, done.stderr
        return made

    return run

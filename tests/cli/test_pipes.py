import os
import subprocess
import sys

import numpy as np
import pytest

from tests.toys import logged

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "tracediff"]


@pytest.mark.parametrize("options", [["-v"], ["--json", "-"]])
@pytest.mark.parametrize("status", [0, 1])
def test_a_reader_that_leaves_does_not_change_the_verdict(tmp_path, options, status):
    traces = logged(tmp_path / "a", y=np.ones(3)), logged(tmp_path / "b", y=np.ones(3) + status)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:  # noqa: PTH123
        done = subprocess.run([*COMMAND, "compare", *traces, *options], stdout=pipe, stderr=-1)
    assert (done.returncode, done.stderr) == (status, b"")

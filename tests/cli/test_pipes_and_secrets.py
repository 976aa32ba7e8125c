import os
import subprocess
import sys

import numpy as np
import pytest

import tracediff
from tests.toys import logged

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


def test_secrets_on_the_command_line_stay_out_of_the_trace(tmp_path):
    script = "import sys, tracediff; tracediff.log('y', 1.0); assert 'hunter2' in sys.argv"
    (tmp_path / "s.py").write_text(script)
    words = ["s.py", "--hf-token", "hunter2", "--api_key=hunter2", "--max-tokens", "5"]
    subprocess.run([*COMMAND, "record", "-o", "t", *words], cwd=tmp_path, check=True)
    assert "hunter2" not in (tmp_path / "t" / "index" / "rank-0.jsonl").read_text()
    assert tracediff.open(tmp_path / "t").environment["program"][-2:] == ["--max-tokens", "5"]

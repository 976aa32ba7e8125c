import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, *command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": folder, "env": os.environ | {"PATH": path}}
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("qat_bert/check.py", "checkpoint: pass\nprimitives: pass\nfloat: pass\nquantized: pass"),
        ("fused_encoder.py", "at padded or masked positions"),
        ("nvfp4_quantizers.py", "traces/nvfp4/in_mlx      pass  pass"),
        ("fnet/check.py", "FAIL  first divergence in fnet.pooler.dense"),
    ],
)
def test_a_script(tmp_path, script, expected):
    result = run(tmp_path, sys.executable, EXAMPLES / script)
    assert result.returncode == 0, result.stderr
    assert expected in result.stdout


def test_the_training_step(tmp_path):
    assert run(tmp_path, EXAMPLES / "training_step/check.sh").returncode == 0
    folder = tmp_path / "traces/training_step"
    assert json.loads((folder / "report.json").read_text())["coverage"]["paired"] == 12
    assert "PASS" in (folder / "report.md").read_text()

    np.savez(
        folder / "late.npz", **dict(np.load(folder / "optax.npz")) | {"optimizer/head/step": 2}
    )
    config = EXAMPLES / "training_step/tolerances.toml"
    result = run(folder, "tracediff", "compare", "torch.npz", "late.npz", "--config", config)
    assert (result.returncode, "optimizer/head/step" in result.stdout) == (1, True)

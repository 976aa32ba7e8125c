"""The example's block is marked `py`, so that no test imports Keras into the process of others."""

import pytest
from click.testing import CliRunner

from tests.docs.pages import ROOT, blocks, without_measurements
from tests.recorders.keras_recorder.conftest import run_python
from tracediff.cli import main

pytestmark = pytest.mark.slow

PAGE = ROOT / "docs" / "keras.md"


def test_the_example_gives_the_report_that_is_shown(tmp_path):
    (source,), (shown,) = blocks(PAGE, "py"), blocks(PAGE, "text")
    script = tmp_path / "train.py"
    script.write_text(source)
    for backend, epsilon in (("torch", "1e-3"), ("jax", "1e-5")):
        run_python(backend, "tracediff", "record", "-o", tmp_path / backend, script, epsilon)
    done = CliRunner().invoke(main, ["compare", str(tmp_path / "torch"), str(tmp_path / "jax")])
    assert without_measurements(done.output).startswith(without_measurements(shown))

"""`tracediff record`, in a process of its own as users run it."""

import json

import pytest
from click.testing import CliRunner

from tracediff.cli import main

pytestmark = pytest.mark.slow

REPORTING = """
    import json, sys, tracediff
    import neighbour
    tracediff.log("x", [1.0, 2.0])
    is_main = sys.modules["__main__"].__dict__ is globals()
    print(json.dumps({"argv": sys.argv, "name": __name__, "is_main": is_main, "file": __file__}))
"""


@pytest.fixture
def neighbour(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts" / "neighbour.py").touch()


def test_a_script_keeps_its_arguments_name_and_import_path(run_script, neighbour, tmp_path):
    made = run_script(REPORTING, "-o", "its own", "--force", "--help")
    assert json.loads(made.stdout) == {
        "argv": ["scripts/train.py", "-o", "its own", "--force", "--help"],
        "name": "__main__",
        "is_main": True,
        "file": str(tmp_path / "scripts" / "train.py"),
    }
    assert (made.status, made.trace.complete, made.labels()) == (0, True, ["x"])
    assert "recorded 1 tensor (16 B) in trace" in made.stderr


def test_a_module_is_run_as_python_runs_it(run_script, tmp_path):
    (tmp_path / "neighbour.py").touch()
    made = run_script(REPORTING, "--steps", "7", before=["-m", "scripts.train"])
    said = json.loads(made.stdout)
    assert said["argv"] == [str(tmp_path / "scripts" / "train.py"), "--steps", "7"]
    assert (said["name"], said["is_main"], made.labels()) == ("__main__", True, ["x"])


@pytest.mark.parametrize(
    ("ending", "status", "complete"),
    [("sys.exit(0)", 0, True), ("sys.exit(7)", 7, False), ("sys.exit('why')", 1, False)],
)
def test_the_exit_status_is_the_script_s(run_script, ending, status, complete):
    made = run_script(f"import sys, tracediff; tracediff.log('x', 1); {ending}")
    assert (made.status, made.trace.complete) == (status, complete)


def test_a_script_s_traceback_starts_in_the_script(run_script):
    made = run_script("import tracediff; tracediff.log('x', 1); 1 / 0")
    assert made.status == 1
    assert "train.py" in made.stderr.splitlines()[1]
    assert "ZeroDivisionError" in made.trace.ending


def test_a_syntax_error_is_shown_as_python_shows_it(run_script):
    made = run_script("def (")
    assert made.status == 1
    assert "SyntaxError" in made.stderr
    assert "launcher" not in made.stderr
    assert not made.path.exists()


def test_a_killed_script_leaves_what_it_had_recorded(run_script):
    made = run_script("import os, tracediff; tracediff.log('x', 5); os._exit(9)")
    assert (made.status, made.trace.complete, made.read("activations", "x")) == (9, False, 5)


def test_threads_forks_and_a_change_of_folder_do_not_harm_the_trace(run_script):
    made = run_script(
        """
        import os, sys, threading, tracediff
        os.chdir("scripts")
        if os.fork() == 0:
            tracediff.log("child", 1)
            sys.exit(0)
        os.wait()
        threading.Timer(0.1, tracediff.log, ("late", 1)).start()
        """
    )
    assert (made.status, made.trace.complete, made.labels()) == (0, True, ["late"])
    assert made.stderr.count("recorded") == 1


_PROGRAMS = {
    "mlx": "import mlx.core as mx, mlx.nn as nn; nn.Linear(1, 1)(mx.ones(1))",
    "torch": "import torch; torch.nn.Linear(1, 1)(torch.ones(1)).backward()",
    "jax": "import equinox, jax; equinox.filter_grad(equinox.nn.Identity())(jax.numpy.ones(()))",
}


@pytest.mark.parametrize("framework", _PROGRAMS)
def test_a_framework_is_hooked_when_imported_and_no_other_is_imported(run_script, framework):
    made = run_script(f"import sys; {_PROGRAMS[framework]}; print(*sys.modules)")
    heavy = {"torch", "mlx", "jax", "flax", "optax", "transformers", "zarr"}
    assert heavy & set(made.stdout.split()) == {framework}
    assert made.labels("logits") == ["output"]
    assert framework in made.trace.environment


def test_a_recording_of_nothing_is_an_error_that_says_why(run_script):
    made = run_script("print('ran')")
    assert (made.status, made.stdout, made.path.exists()) == (2, "ran\n", False)
    assert "nothing was recorded: the program imported no framework" in made.stderr


def test_a_missing_module_is_refused(run_script):
    made = run_script("", before=["-m", "scripts.absent"])
    assert made.status == 2
    assert made.stderr.startswith("tracediff: there is no module named 'scripts.absent'")


def test_a_trace_is_replaced_only_under_force(run_script):
    run_script("import tracediff; tracediff.log('old', 1)")
    new = "import tracediff; tracediff.log('new', 1)"
    refused = run_script(new)
    assert (refused.status, refused.labels()) == (2, ["old"])
    assert "--force" in refused.stderr
    assert run_script(new, before=["--force", "scripts/train.py"]).labels() == ["new"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a SCRIPT"),
        (["absent.py"], "there is no script at absent.py"),
        (["--model", "m"], "--model needs --backend"),
        (["--model", "m", "--backend", "mxl"], "Did you mean 'mlx'?"),
        (["--model", "m", "--backend", "mlx", "--dtype", "flaot32"], "Did you mean 'float32'?"),
        (["--model", "m", "--backend", "mlx", "--generate", "-1"], "--generate"),
        (["--generate", "2", "train.py"], "--generate is for recording a pretrained model"),
        (["--stage", "gradient", "train.py"], "Did you mean 'gradients'?"),
        (["--steps", "5:2", "train.py"], "cannot read '5:2'"),
        (["--depth", "-1", "train.py"], "Give 0 for the model alone"),
    ],
)
def test_misuse_is_refused_with_the_way_out(tmp_path, arguments, message):
    result = CliRunner().invoke(main, ["record", "-o", str(tmp_path / "trace"), *arguments])
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "trace").exists()


FAULTY_HOOK = """
    import sys, torch, tracediff_torch.tensors
    model = torch.nn.Linear(2, 2)
    model(torch.ones(2))
    tracediff_torch.tensors.host_tensor = None
    print(model(torch.ones(2)).shape)
    if "crash" in sys.argv:
        raise KeyError("its own")
"""


@pytest.mark.parametrize(("ending", "status"), [("well", 2), ("crash", 1)])
def test_a_fault_in_a_hook_ends_the_trace_and_not_the_program(run_script, ending, status):
    made = run_script(FAULTY_HOOK, ending)
    assert (made.status, made.stdout, len(made.trace)) == (status, "torch.Size([2])\n", 4)
    assert made.trace.ending.startswith(
        "a hook of tracediff's raised TypeError at tracediff_torch."
    )
    assert ("Traceback" in made.stderr, "KeyError" in made.stderr) == (status == 1,) * 2


def test_a_variable_that_is_only_annotated_does_not_stop_the_recording(run_script):
    made = run_script(
        """
        import numpy as np, torch
        pooled: np.ndarray
        pooled = torch.nn.Linear(2, 3)(torch.ones(4, 2)).detach().numpy().mean(0)
        """
    )
    assert made.trace.complete
    assert "pooled" in made.labels("results")

import os
import re
import subprocess
import sys
from textwrap import dedent

import pytest

import tracediff

pytestmark = pytest.mark.slow

SUITE = """
import os
import numpy as np, pytest, tracediff

def model(seed=0):
    x = np.random.default_rng(seed).standard_normal(64)
    tracediff.log("hidden", x * float(os.environ.get("SCALE", 1)))

def test_plain(golden):
    with golden:
        model()

@pytest.mark.parametrize("seed", [1, 2, 3, 4], ids=["a/b", "a b", "Up", "up"])
def test_many(golden, seed):
    with golden():
        model(seed)

class TestGroup:
    def test_plain(self, golden):
        with golden("first", tol="all:rtol=0.5"):
            model(5)
        with golden("second"):
            model(6)
"""


SKETCHING = """
import os
import numpy as np, tracediff

def test_large(golden):
    with golden(sketch=True):
        x = np.random.default_rng(0).standard_normal((500, 200))
        tracediff.log("hidden", x * float(os.environ.get("SCALE", 1)))
"""


class Project:
    def __init__(self, root):
        self.root, self.goldens = root, root / "goldens" / "test_model"
        (root / "pytest.ini").write_text("[pytest]\n")
        self.write(SUITE)

    def write(self, source):
        (self.root / "test_model.py").write_text(dedent(source))

    def run(self, *words, status=0, **variables):
        plugins = ["-p", "tracediff.golden.plugin", *(["-p", "xdist"] if "-n2" in words else [])]
        variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # Other plugins are slow to import.
        done = subprocess.run(
            [sys.executable, "-m", "pytest", *plugins, "--basetemp=kept", *words],
            cwd=self.root,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def files(self):
        return {path.name: path.read_bytes() for path in self.goldens.iterdir()}


def unused(output):
    return re.findall(r"goldens.(\S+)\.zip", output.partition("that no test uses")[2])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_from_no_golden_to_a_caught_fault(project):
    missing = project.run("-x", status=1)
    assert "there is no golden at" in missing
    assert "pytest --tracediff-update test_model.py::test_plain" in missing

    assert "goldens written" in project.run("--tracediff-update", "-n2")
    written = project.files()
    assert len({name.lower() for name in written}) == len(set(written.values())) == 7
    assert {"test_plain.zip", "test_many-up.zip", "TestGroup.test_plain@first.zip"} < set(written)
    assert "host" not in tracediff.open(project.goldens / "test_plain.zip").environment

    assert "tracediff:" not in project.run()
    assert not list(project.root.glob("kept/*/candidate"))

    failed = project.run("-k", "TestGroup", status=1, SCALE="1.01")
    assert "first divergence in hidden" in failed
    kept = re.search(r"kept at (\S+)", failed)[1]
    assert tracediff.compare(project.goldens / "TestGroup.test_plain@second.zip", kept).verdict == (
        "fail"
    )

    assert "was not written" in project.run("--tracediff-update", status=1, SCALE="nan")
    project.run("--tracediff-update")
    assert project.files() == written


def test_only_goldens_that_are_surely_unused_are_listed(project):
    project.run("--tracediff-update")
    (project.goldens.parent / "test_deleted").mkdir()
    for stray in ("test_renamed", "test_plain@old", "../test_deleted/test_x"):
        (project.goldens / f"{stray}.zip").touch()
    gone, old, renamed = (
        "test_deleted/test_x",
        "test_model/test_plain@old",
        "test_model/test_renamed",
    )
    assert unused(project.run("-n2")) == [gone, old, renamed]
    assert unused(project.run("-k", "many")) == [gone, renamed]
    assert unused(project.run(status=1, SCALE="3")) == [gone, renamed]
    assert unused(project.run("test_model.py::test_many")) == []


def test_misuse_and_damage_fail_with_the_cause(project):
    project.write("""
        import tracediff

        def test_forgets(golden):
            golden()

        def test_twice(golden):
            for _ in range(2):
                with golden():
                    tracediff.log("x", 1.0)

        def test_raises(golden):
            with golden():
                tracediff.log("x", 1.0)
                raise KeyError("the model's own")

        def test_elsewhere(golden):
            with golden(reference="pointer.zip"):
                tracediff.log("x", 1.0)
    """)
    (project.root / "pointer.zip").write_text("version https://git-lfs.github.com/spec/v1\n")
    output = project.run("--tracediff-update", status=1)
    for cause in ("compared nothing", "two golden blocks", "the model's own", "git lfs pull"):
        assert cause in output
    assert list(project.files()) == ["test_twice.zip"]


def test_a_run_that_does_not_use_it_imports_nothing_heavy(project):
    project.write("""
        import sys

        def test_light():
            assert "tracediff.golden.plugin" in sys.modules
            assert not {"numpy", "rich", "click", "xxhash", "tracediff.trace"} & set(sys.modules)
    """)
    assert "1 passed" in project.run()


def test_the_installed_plugin_gives_the_fixture(golden, tmp_path):
    with tracediff.record(tmp_path / "t"):
        tracediff.log("x", 1.0)
    with pytest.raises(pytest.fail.Exception, match="first divergence in x"):  # noqa: SIM117
        with golden(reference=tmp_path / "t"):
            tracediff.log("x", 2.0)


def test_a_golden_may_be_a_sketch(tmp_path):
    (project := Project(tmp_path)).write(SKETCHING)
    project.run("--tracediff-update")
    assert len(project.files()["test_large.zip"]) < 8_000
    project.run()
    assert "the errors are estimates" in project.run(status=1, SCALE="1.001")

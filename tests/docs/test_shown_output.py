"""Each `console` block of the manual is what its commands print in `examples/first_port`."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.docs.pages import PAGES, ROOT, blocks, without_measurements

pytestmark = pytest.mark.slow

BLOCKS = [pytest.param(block, id=page.name) for page in PAGES for block in blocks(page, "console")]


def printed(command):
    words = [sys.executable, "-m", *shlex.split(command)]
    return subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def assert_is_part_of(shown, output):
    """A line of three dots stands for any number of lines."""
    parts = re.split(r"(?m)^ *\.\.\.\n", without_measurements(shown))
    assert re.search(".*".join(map(re.escape, parts)), without_measurements(output), re.S), output


@pytest.fixture(autouse=True)
def first_port(tmp_path, monkeypatch):
    for script in (ROOT / "examples" / "first_port").glob("*.py"):
        shutil.copy(script, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("block", BLOCKS)
def test_the_last_command_prints_what_is_shown(block):
    *_, output = map(printed, re.findall(r"(?m)^\$ (.*)", block))
    assert_is_part_of(re.sub(r"(?m)^\$ .*\n", "", block), output)


def test_the_fix_that_the_readme_gives_makes_the_port_pass(tmp_path):
    port = tmp_path / "port.py"
    port.write_text(port.read_text().replace("gelu_approx", "gelu"))
    (shown,) = blocks(ROOT / "README.md", "text")
    output = printed("tracediff check reference.py port.py")
    # Which pair comes closest to its allowance depends on the processor.
    assert_is_part_of(re.sub(r"(?m)^  closest .*", "...", shown), output)

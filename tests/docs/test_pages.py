"""Runs the manual's commands and code, on a small model that stands in for the reader's."""

import re
import runpy
import shutil
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.numpy import save_file

import tracediff
from tests.docs import stand_in
from tests.docs.pages import PAGES, ROOT, anchors, blocks, commands, prose
from tracediff.cli import main
from tracediff.config.settings import load_config

pytestmark = pytest.mark.slow

pytest_plugins = ["pytester"]

SCRIPT = Path(stand_in.__file__)
# Other tests run these, as they need a download, several processes or a cluster.
ELSEWHERE = ("--model", "--scheduler", "examples/", "traces/sharded", "doctor")
WITH_THEIR_OWN_TESTS = ("format.md", "recorders.md")


def each_page_with(find, name):
    """Runs a test on what `find` gives for a page, for the pages that have any."""
    found = {page.name: items for page in PAGES if (items := list(find(page)))}
    assert found, f"no page has {name}"
    return pytest.mark.parametrize(name, found.values(), ids=found)


def runnable_commands(page):
    for words in commands(page):
        if not (is_synopsis(words) or any(mark in word for word in words for mark in ELSEWHERE)):
            yield words


def own_blocks(page, language):
    found = [] if page.name in WITH_THEIR_OWN_TESTS else blocks(page, language)
    return [code for code in found if "def test_" not in code]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("docs") / "trace"
    with tracediff.record(path):
        runpy.run_path(SCRIPT, run_name="__main__")
    return path


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def provide(word, trace):
    """Make the script, dump or trace that a word names, unless an earlier command did."""
    path, tensors = Path(word), {"weight": np.ones((2, 3), np.float32)}
    if word == "package.train":
        path = Path("package/train.py")
    if path.exists() or "://" in word:
        return
    if path.suffix == ".py":
        path.parent.mkdir(exist_ok=True)
        shutil.copy(SCRIPT, path)
    elif path.suffix == ".npz":
        np.savez(path, **tensors)
    elif path.suffix == ".safetensors":
        save_file(tensors, path)
    elif word.endswith("bf16"):
        with tracediff.record(path):
            stand_in.seeded_model().bfloat16()(stand_in.seeded_tokens(8).bfloat16())
    elif re.fullmatch(r"traces/[\w-]+|original/|reloaded/|[AB]|TRACE", word):
        shutil.copytree(trace, path)


def is_synopsis(words):
    return any("[" in word or word in ("REFERENCE", "MODULE") for word in words)


@each_page_with(commands, "lines")
def test_every_flag_exists(lines):
    for name, *words in lines:
        parameters = main.commands[name].params
        known = {flag for option in parameters for flag in option.opts + option.secondary_opts}
        own = re.split(r"\.py\b|torch\.distributed\.run", " ".join(words))[0]
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", own)) <= known


@each_page_with(runnable_commands, "lines")
def test_the_commands_run(lines, trace, folder):
    for words in lines:
        words = [word.replace("s3://", f"memory://{folder.name}/") for word in words]
        output = words[words.index("-o") + 1] if "-o" in words else None
        if output:
            shutil.rmtree(output, ignore_errors=True)
        for word in set(words) - {output}:
            provide(word.split()[0], trace)
        result = CliRunner().invoke(main, words)
        assert result.exit_code == 0, f"{words}: {result.output}"


class Launcher:
    def __getitem__(self, grid):
        return lambda x, out: out.copy_(x.softmax(-1))


@each_page_with(partial(own_blocks, language="python"), "codes")
def test_the_code_runs(codes, trace, folder):
    names = vars(stand_in) | {"tracediff": tracediff, "np": np, "pytest": pytest, "torch": torch}
    names |= {"model": stand_in.seeded_model(), "batch": stand_in.seeded_tokens(8), "probs": 0.5}
    names |= {"my_softmax": Launcher(), "product": product, "module": stand_in.Attention()}
    names |= {"make_input": lambda rows, columns: torch.randn(rows, columns), "amax": 1.0}
    names |= {"codes": np.zeros((100, 24), "u1"), "scales": np.zeros(128 * 4, "u1")}
    for code in codes:
        for name in set(re.findall(r'"(traces/\w+)"', code)):
            if f'record("{name}"' not in code:
                provide(name, trace)
        if "load_call" in code:
            extract = "extract", str(trace), "model.layers.17.self_attn", "-o", "attention"
            CliRunner().invoke(main, extract)
        if code.startswith("q = "):
            with tracediff.record("logged"):
                exec(code, names)
        else:
            exec(code, names)


def test_the_golden_tests_run(pytester, trace):
    code = "".join(blocks(ROOT / "docs" / "goldens.md", "python"))
    preamble = (
        f"{SCRIPT.read_text()}\nimport pytest\nmodel, batch = seeded_model(), seeded_tokens(8)\n"
    )
    pytester.makepyfile(
        test_file=preamble + code.replace("s3://team/goldens/model.zip", str(trace))
    )
    pytester.runpytest_inprocess("--tracediff-update").assert_outcomes(passed=3)
    assert (pytester.path / "goldens/test_file/test_decoder-64.zip").is_file()
    pytester.runpytest_inprocess().assert_outcomes(passed=3)


@each_page_with(partial(own_blocks, language="toml"), "texts")
def test_the_configs_load(texts, folder):
    for text in texts:
        (folder / "config.toml").write_text(text)
        assert load_config(folder / "config.toml", (), None) != load_config(None, (), None)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "traces" / "README.md"], ids=lambda p: p.name
)
def test_the_links_lead_somewhere(page):
    text = re.sub("`.*?`", "", prose(page))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"

import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import tracediff
from benchmarks.ports import training
from tests.cli.test_commands import command
from tests.toys import net, run, tokens

pytestmark = pytest.mark.slow

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from tracediff.cli import main; main()"


def replay(*args, program=("-m", "tracediff")):
    return subprocess.run(
        [sys.executable, *program, "replay", *map(str, args)], capture_output=True, text=True
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return training.from_source(training.script("torch")).record(
        tmp_path_factory.mktemp("replay") / "reference"
    )


def test_an_unmodified_script_without_the_references_framework(reference, tmp_path):
    before, script = contents(reference), training.EXAMPLES / "train_mlx.py"
    result = replay(
        reference,
        "--isolate",
        "-o",
        tmp_path / "t",
        script,
        "--its-own",
        program=("-c", WITHOUT_TORCH),
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("loss") == 5
    assert tracediff.compare(reference, tmp_path / "t").passed
    assert contents(reference) == before


def test_the_advice_leads_from_a_failure_to_a_replay_and_a_reproducer(
    reference, tmp_path, monkeypatch
):
    def follow(candidate):
        lines = str(tracediff.compare(reference, candidate)).splitlines()
        [words] = (shlex.split(line)[2:] for line in lines if line.startswith("  next"))
        assert (
            subprocess.run(
                [sys.executable, "-m", "tracediff", *words], capture_output=True
            ).returncode
            == 0
        )
        return words[0]

    monkeypatch.chdir(tmp_path)
    shutil.copy(training.EXAMPLES / "task.py", tmp_path)
    (tmp_path / "my port.py").write_text(training.script("mlx").replace("nn.gelu", "nn.relu"))
    subprocess.run(
        [sys.executable, "-m", "tracediff", "record", "-o", "port", "my port.py"], check=True
    )
    assert [follow("port"), follow("port-replay")] == ["replay", "extract"]
    assert "0.weight" in tracediff.load_call("reproducer").parameters


def test_a_pretrained_model_gets_the_references_prompt_and_tokens(tmp_path):
    model = "--model", "distilbert/distilgpt2", "--generate", 2, "--backend"
    assert (
        command(
            "record", "-o", tmp_path / "a", "--prompt", "The river rose", *model, "torch"
        ).exit_code
        == 0
    )
    result = replay("-o", tmp_path / "b", tmp_path / "a", "--prompt", "Two", *model, "mlx")
    assert result.returncode == 0, result.stderr
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").passed


def test_another_model_is_refused(tmp_path):
    result = replay(
        run(tmp_path / "a", net(depth=9)), "-o", tmp_path / "t", training.EXAMPLES / "train_mlx.py"
    )
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert "the program does not run the model in" in result.stderr
    assert not (tmp_path / "t").exists()


@pytest.mark.parametrize(
    ("output", "option", "message"),
    [
        ("", "--force", "would write to the reference"),
        ("inside", "--force", "would write to the reference"),
        ("../t", "--stress", "needs --isolate"),
    ],
)
def test_misuse(reference, output, option, message):
    result = command("replay", reference, option, "-o", reference / output, __file__)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_an_extracted_call_serves_a_unit_test_and_a_comparison(tmp_path):
    model = net()
    with tracediff.record(tmp_path / "whole"):
        model(tokens())
        model(tokens(seed=1))
    assert (
        command("extract", tmp_path / "whole", "blocks.1#2", "-o", tmp_path / "small").exit_code
        == 0
    )
    call, block = tracediff.load_call(tmp_path / "small"), net(seed=9).blocks[0]
    block.load_state_dict({name: torch.tensor(value) for name, value in call.parameters.items()})
    given = torch.tensor(call.inputs["x"])
    assert torch.equal(given, model.blocks[0](model.embed(tokens(seed=1))))
    assert np.array_equal(block(given).detach(), call.outputs["output"])
    assert tracediff.compare(
        tmp_path / "small", run(tmp_path / "alone", block, given), strict=True
    ).passed


def test_extract_suggests_a_module(tmp_path):
    result = command("extract", run(tmp_path / "a", net()), "blocks.1.nrom", "-o", tmp_path / "b")
    assert (result.exit_code, "Did you mean 'blocks.1.norm'?" in result.stderr) == (2, True)

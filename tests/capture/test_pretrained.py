"""`--model`, on a tiny checkpoint of a real class."""

import pytest
import tokenizers
import torch
import transformers
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

from tests.capture.recordings import Recording
from tracediff.cli import main

BACKENDS = ["torch", "mlx"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Saved in bfloat16, and with the `transformer.` prefix that mlx-lm does not expect."""
    folder = tmp_path_factory.mktemp("checkpoint")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate("abcd")}, "a")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "n_ctx": 8, "vocab_size": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=1.0)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def run(checkpoint, tmp_path):
    def run(backend, *options, model=checkpoint):
        made = Recording(tmp_path / backend)
        arguments = ["-o", made.path, "--model", model, "--backend", backend, "--prompt", "b c d"]
        made.result = CliRunner().invoke(main, ["record", *map(str, arguments), *options])
        return made

    return run


def test_both_backends_decode_the_same_tokens_in_float32(run):
    ours, theirs = (run(backend, "--generate", "2") for backend in BACKENDS)
    assert [entry.shape for entry in ours.entries("inputs")] == [(1, 3), (1, 1), (1, 1)]
    for a, b in zip(ours.entries("inputs"), theirs.entries("inputs"), strict=True):
        assert_array_equal(a.read(), b.read())
    for a, b in zip(ours.entries("logits"), theirs.entries("logits"), strict=True):
        assert a.dtype == b.dtype == "float32"
        assert_allclose(a.read(), b.read(), atol=1e-4)
    assert ours.entries("inputs")[1].read() == ours.entries("logits")[0].read()[0, -1].argmax()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_model_runs_once_in_the_type_that_is_asked_for(run, backend):
    assert [entry.dtype for entry in run(backend, "--dtype", "bf16").entries("logits")] == [
        "bfloat16"
    ]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("options", "message"),
    [(["--prompt", ""], "the prompt has no tokens"), (["--device", "tpu9"], "tpu9")],
)
def test_bad_options_are_refused(run, backend, options, message):
    made = run(backend, *options)
    assert (made.result.exit_code, made.path.exists()) == (2, False)
    assert message in made.result.stderr


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_folder_that_holds_no_model_is_refused(run, backend, tmp_path):
    result = run(backend, model=tmp_path).result
    assert result.exit_code == 2
    assert "Check --model" in result.stderr

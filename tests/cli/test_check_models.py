"""`check --model` goes beyond its prompt, and can load only a model's first layers."""

import json
import shutil

import pytest
import torch
import transformers

import tracediff
from benchmarks.ports import decoders, gguf_files
from tests.cli.test_check import check
from tracediff.check.model_inputs import ModelInputs

pytestmark = pytest.mark.slow

BOTH = "--backend", "torch", "--backend", "mlx"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    config = transformers.Gemma3TextConfig(
        hidden_size=64,
        intermediate_size=48,
        num_hidden_layers=6,
        head_dim=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        query_pre_attn_scalar=16,
        vocab_size=len(tokenizer),
        sliding_window=48,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    for part in (transformers.Gemma3ForCausalLM(config), tokenizer):
        part.save_pretrained(folder)
    return folder


def inputs(done):
    return [x for x in json.loads(done.stdout)["experiments"] if x["name"] == "inputs"]


def test_it_runs_a_cache_a_padded_batch_and_a_long_prompt_on_the_first_layers(model):
    [ran] = inputs(check("--model", model, *BOTH, "--layers", "2", "--json", "-", status=0))
    assert (
        "2 tokens through the cache, a batch padded on the left, a prompt of 52" in ran["summary"]
    )
    for side in ("reference", "candidate"):
        trace = list(tracediff.open(f"traces/check/{side}"))
        assert {(1, 1), (2, 19), (1, 52)} <= {x.shape for x in trace if x.stage == "inputs"}
        assert [any(f"layers.{n}." in x.name for x in trace) for n in (1, 2)] == [True, False]


def test_a_wrong_window_fails(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"sliding_window": 49}))
    check("--model", model, "--model", other, *BOTH, status=1)


def test_an_onnx_encoder_is_shortened_and_padded():
    models = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
    sides = "--model", models[0], "--model", models[1], "--backend", "torch", "--backend", "onnx"
    [ran] = json.loads(check(*sides, "--layers", "2", "--json", "-", status=0).stdout)[
        "experiments"
    ]
    assert ran["summary"] == "the prompt, a batch padded on the right"
    assert not any("layer.2" in x.name for x in tracediff.open("traces/check/candidate"))


def test_a_gguf_file_is_shortened(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    conversion = gguf_files.converted(decoders.pretrained_checkpoint(name))
    file = gguf_files.write(conversion, tmp_path / "smollm2.gguf")
    sides = "--model", name, "--model", file, "--backend", "torch", "--backend", "llama.cpp"
    ran = inputs(check(*sides, "--layers", "2", "--length", "40", "--json", "-", status=0))
    assert [x["verdict"] for x in ran] == ["pass", None]
    assert not any("blk.2." in x.name for x in tracediff.open("traces/check/candidate"))


def test_more_layers_than_there_are(model):
    assert "has only 6" in check("--model", model, *BOTH, "--layers", "7", status=2).stderr


def chosen(folder, config, backends=("torch", "mlx"), **given):
    (folder / "config.json").write_text(json.dumps(config))
    unset = dict.fromkeys(["generate", "layers", "padded", "length"])
    return ModelInputs.chosen({"model": [str(folder)], "backend": backends} | unset | given)


LARGE = {
    "architectures": ["MistralForCausalLM"],
    "sliding_window": 4096,
    "hidden_size": 4096,
    "num_hidden_layers": 62,
    "max_position_embeddings": 32768,
}


def test_what_is_not_reached_is_said(tmp_path):
    assert chosen(tmp_path, LARGE, ("torch", "llama.cpp")).unreached == [
        "a batch padded on the left, which llama.cpp does not take",
        "sliding_window = 4,096, which needs --length 4100",
    ]


def test_the_users_own_choices_hold(tmp_path):
    found = chosen(tmp_path, LARGE, generate=0, padded="none", length=4100)
    assert (found.options, found.unreached) == ({"length": 4100}, [])


def test_an_encoder_is_padded_on_the_right_and_generates_nothing(tmp_path):
    assert chosen(tmp_path, {"architectures": ["BertModel"]}).options == {"padded": "right"}

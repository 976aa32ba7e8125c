"""ONNX files against PyTorch and against each other."""

import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import transformers
from click.testing import CliRunner
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import tracediff
from tests.runtimes.exports import export, rulings, run_file, start
from tests.toys import net, run, tokens
from tracediff.cli import main

pytestmark = pytest.mark.slow

PLAIN = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
each_exporter = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


def with_tanh_gelu():
    model = net()
    model.blocks[1].function = lambda x: nn.functional.gelu(x, approximate="tanh")
    return model


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


@each_exporter
def test_blame_names_the_node_and_its_attributes(tmp_path, dynamo):
    file = export(tmp_path / "net.onnx", with_tanh_gelu(), tokens(), dynamo=dynamo)
    reference, candidate = run(tmp_path / "a", net()), run_file(tmp_path / "b", file, tokens())
    report = tracediff.compare(reference, candidate)
    first = report.first_divergence
    assert (first.reference, first.kind) == ("blocks.1", "activation")
    assert "self.function(" in first.lines.reference[0].text
    assert first.lines.candidate[0].file == str(file)
    assert any("Gelu(approximate=tanh)" in line.text for line in first.lines.candidate[:3])
    assert any(line.file.endswith(".py") for line in first.lines.candidate) == dynamo
    assert f"tracediff extract {candidate} blocks.1 -o region.onnx" in str(report)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_extracted_region_runs_alone_and_gives_what_was_recorded(tmp_path, dtype):
    file = export(tmp_path / "net.onnx", with_tanh_gelu(), tokens())
    if dtype == "float16":
        with warnings.catch_warnings(action="ignore"):
            onnx.save(convert_float_to_float16(onnx.load(file)), file)
    trace, region = run_file(tmp_path / "t", file, tokens()), tmp_path / "region.onnx"
    assert command("extract", trace, "blocks.1", "-o", region).exit_code == 0
    onnx.checker.check_model(region)
    assert all("/blocks.1/" in node.name for node in onnx.load(region).graph.node)
    inputs, outputs = (dict(np.load(tmp_path / f"region.{x}.npz")) for x in ("inputs", "outputs"))
    results = start(region).run(list(outputs), inputs)
    np.testing.assert_allclose(results, list(outputs.values()), atol=100 * np.finfo(dtype).eps / 4)


def test_extract_loses_no_file_and_says_what_it_needs(tmp_path):
    file = export(tmp_path / "net.onnx", net(), tokens())
    trace, region = run_file(tmp_path / "t", file, tokens()), tmp_path / "region.onnx"
    words = "extract", trace, "head", "-o"
    assert "overwrite the model" in command(*words, file, "--force").output
    moved = file.rename(tmp_path / "moved.onnx")
    assert "Give it with --model" in command(*words, region).output
    assert command(*words, region, "--model", moved).exit_code == 0
    assert "Add --force" in command(*words, region, "--model", moved).output
    other = run(tmp_path / "torch", net())
    assert "not recorded from a .onnx" in command("extract", other, "head", "-o", region).output


def test_a_file_with_no_names_is_compared_node_by_node(tmp_path):
    traces = []
    for name, source in (("a", net()), ("b", net()), ("c", with_tanh_gelu())):
        model = onnx.load(export(tmp_path / f"{name}.onnx", source, tokens()))
        for number, node in enumerate(model.graph.node):
            node.name = f"{node.op_type}_{number}"
        level = {"level": PLAIN} if name == "a" else {}
        traces.append(run_file(tmp_path / name, model.SerializeToString(), tokens(), **level))
    assert tracediff.compare(traces[0], traces[1]).passed
    assert tracediff.compare(traces[0], traces[2]).first_divergence.candidate.startswith("Gelu_")
    reference = run(tmp_path / "torch", net())
    assert tracediff.compare(reference, traces[1]).passed
    assert tracediff.compare(reference, traces[2]).first_divergence.reference == "blocks.1"


class Batches(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"tokens": tokens(seed=seed).numpy()} for seed in range(4))

    def get_next(self):
        return next(self.batches, None)


def four_bits(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, is_symmetric=False)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


QUANTIZERS = {
    "dynamic": quantization.quantize_dynamic,
    "per-channel": lambda a, b: quantization.quantize_dynamic(a, b, per_channel=True),
    "7 bits": lambda a, b: quantization.quantize_dynamic(a, b, per_channel=True, reduce_range=True),
    "qdq": lambda a, b: quantization.quantize_static(a, b, Batches(), per_channel=True),
    "operators": lambda a, b: quantization.quantize_static(
        a,
        b,
        Batches(),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
    ),
    "four-bits": four_bits,
}


@pytest.mark.parametrize("quantize", QUANTIZERS.values(), ids=QUANTIZERS)
def test_a_quantised_file_passes_and_a_wrong_weight_in_it_fails(tmp_path, quantize):
    wrong = net(2)
    wrong.blocks[1].up.weight.data *= 1.5
    for name, model in (("right", net(2)), ("wrong", wrong)):
        file = export(tmp_path / f"{name}.onnx", model, tokens(), input_names=["tokens"])
        with tracediff.record(tmp_path / name), warnings.catch_warnings(action="ignore"):
            quantize(file, small := tmp_path / f"{name}-small.onnx")
            start(small).run(None, {"tokens": tokens().numpy()})
        assert {call.root for call in tracediff.open(tmp_path / name).calls.values()} == {
            small.name
        }
    floats = run_file(tmp_path / "floats", tmp_path / "right.onnx", tokens())
    for reference in (run(tmp_path / "torch", net(2)), floats):
        report = tracediff.compare(reference, tmp_path / "right")
        assert report.passed, report
        first = tracediff.compare(reference, tmp_path / "wrong").first_divergence
        assert first.reference == "blocks.1.up.weight"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.relu = nn.Embedding(40, 16), nn.ReLU()
        self.rnn = nn.LSTM(16, 16, batch_first=True, bidirectional=True)
        self.shared, self.head = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        x = self.relu(self.rnn(self.embed(x))[0])
        return self.head(self.relu(self.shared(self.shared(x))))


@each_exporter
def test_a_recurrent_layer_and_modules_that_are_called_twice(tmp_path, dynamo):
    torch.manual_seed(0)
    file = export(tmp_path / "net.onnx", model := Recurrent(), tokens(), dynamo=dynamo)
    traces = run(tmp_path / "a", model), run_file(tmp_path / "b", file, tokens())
    report = tracediff.compare(*traces)
    assert report.passed, report
    assert {"relu:output#2", "shared:output#2"} <= rulings(*traces).keys()


def convolutions(eps=1e-5, bias=True):
    torch.manual_seed(0)
    norms = [nn.BatchNorm2d(8, eps) for _ in range(2)]
    for norm in norms:
        for tensor in (norm.running_var, norm.running_mean, norm.weight.data, norm.bias.data):
            tensor.uniform_(0.05, 1)
    first, second = nn.Conv2d(3, 8, 3, bias=bias), nn.Conv2d(8, 8, 3, 2, 1, bias=bias)
    return nn.Sequential(first, norms[0], nn.ReLU(), second, norms[1], nn.ReLU()).eval()


@pytest.mark.parametrize("bias", [False, True])
def test_a_folded_norm_is_checked_and_hides_no_fault_beside_it(tmp_path, bias):
    image = torch.randn(2, 3, 10, 10, generator=torch.Generator().manual_seed(1))
    reference = run(tmp_path / "reference", convolutions(bias=bias), image)
    reflecting = convolutions(bias=bias)
    reflecting[3].padding_mode = "reflect"
    models = {"right": convolutions(bias=bias), "eps": convolutions(1e-3, bias), "pad": reflecting}
    reports = {}
    for name, model in models.items():
        trace = run_file(tmp_path / name, export(tmp_path / "m.onnx", model, image), image)
        reports[name] = tracediff.compare(reference, trace)
    assert reports["right"].passed
    assert rulings(reference, tmp_path / "right")["1:output"].pair.candidate.entry.path == "0"
    assert (reports["eps"].first_divergence.reference, reports["eps"].first_divergence.kind) == (
        "0.weight",
        "eps",
    )
    first = reports["pad"].first_divergence
    assert (first.stage, first.candidate) == ("activations", "3") and first.kind != "weights"


class Images(quantization.CalibrationDataReader):
    def __init__(self, image):
        self.batches = iter([{"image": image.numpy()}])

    def get_next(self):
        return next(self.batches, None)


@each_exporter
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantised_file_may_fold_its_norms_and_drop_its_relus(tmp_path, dynamo, form):
    def in_blocks(layers):
        return nn.Sequential(nn.Sequential(*layers[:3]), nn.Sequential(*layers[3:]), nn.Flatten())

    image = 3 * torch.randn(2, 3, 10, 10, generator=torch.Generator().manual_seed(1))
    reference = run(tmp_path / "reference", in_blocks(convolutions()).eval(), image)
    (wrong := convolutions())[2] = nn.LeakyReLU(0.5)
    for name, layers in (("right", convolutions()), ("wrong", wrong)):
        options = {"dynamo": dynamo, "input_names": ["image"]}
        file = export(tmp_path / "m.onnx", in_blocks(layers).eval(), image, **options)
        quantization.quantize_static(
            file,
            small := tmp_path / f"{name}.onnx",
            Images(image),
            quantization.QuantFormat[form],
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=form == "QOperator",  # Without VNNI, its sums would saturate.
        )
        report = tracediff.compare(reference, run_file(tmp_path / name, small, image))
        assert report.verdict == ("pass" if name == "right" else "fail"), report


def test_what_numpy_makes_of_the_outputs_is_compared(tmp_path):
    file = export(tmp_path / "net.onnx", net(), tokens(), input_names=["x"])
    given = "import torch, onnxruntime\nfrom tests.toys import net, tokens\n"
    session = f"onnxruntime.InferenceSession({str(file)!r})"
    scripts = {
        "torch": "with torch.no_grad():\n    out = net()(tokens())\npooled = out.mean(1)",
        "right": f"out = {session}.run(None, dict(x=tokens().numpy()))[0]\npooled = out.mean(1)",
        "wrong": f"out = {session}.run(None, dict(x=tokens().numpy()))[0]\npooled = out.max(1)",
    }
    for name, code in scripts.items():
        (script := tmp_path / f"{name}.py").write_text(given + code)
        assert command("record", "-o", tmp_path / name, script).exit_code == 0
    assert tracediff.compare(tmp_path / "torch", tmp_path / "right").passed
    assert (
        tracediff.compare(tmp_path / "torch", tmp_path / "wrong").first_divergence.stage
        == "results"
    )


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    trace = tmp_path_factory.mktemp("minilm") / "torch"
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert command("record", "-o", trace, "--model", name, "--backend", "torch").exit_code == 0
    return trace


def test_a_published_export_by_its_name(tmp_path, minilm):
    words = "--model", "Xenova/all-MiniLM-L6-v2", "--backend", "onnx"
    assert command("record", "-o", tmp_path / "t", *words).exit_code == 0
    assert tracediff.compare(minilm, tmp_path / "t").passed
    compared = {r.entry.checksum for r in rulings(minilm, tmp_path / "t").values()}
    outputs = [e for e in tracediff.open(minilm) if e.role == "output" and e.path]
    assert np.mean([entry.checksum in compared for entry in outputs]) > 0.9


class Decoder(nn.Module):
    """With its cache as inputs and outputs, as optimum exports one."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, key, value):
        cache = transformers.DynamicCache([(key, value)])
        logits = self.model(input_ids, attention_mask, past_key_values=cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values


def test_a_decoder_generates_with_its_cache(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.set_attn_implementation("eager")
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    past = [f"past_key_values.0.{name}" for name in ("key", "value")]
    export(
        tmp_path / "model.onnx",
        Decoder(model),
        *(tokens(1, 3), torch.ones(1, 5, dtype=torch.long), *torch.randn(2, 1, 2, 2, 16)),
        input_names=["input_ids", "attention_mask", *past],
        output_names=["logits", "present.0.key", "present.0.value"],
        dynamic_axes={"input_ids": [1], "attention_mask": [1]} | {name: [2] for name in past},
    )
    for backend in ("torch", "onnx"):
        words = "--model", tmp_path, "--backend", backend, "--generate", 3
        result = command("record", "-o", tmp_path / backend, *words)
        assert result.exit_code == 0, result.output
    report = tracediff.compare(tmp_path / "torch", tmp_path / "onnx")
    assert report.passed, report
    assert "model.layers.0.self_attn.o_proj:input#4" in rulings(
        tmp_path / "torch", tmp_path / "onnx"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "absent.onnx"], "there is no file at absent.onnx"),
        (["--model", "net.onnx"], "no tokenizer beside net.onnx"),
        (["--model", "."], "has no model.onnx"),
    ],
)
def test_a_model_that_cannot_be_run_says_why(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    export(tmp_path / "net.onnx", net(1), tokens())
    result = command("record", "-o", "t", *words, "--backend", "onnx")
    assert result.exit_code == 2 and message in result.output


class TwoResults(nn.Module):
    def __init__(self, names=(), swapped=False):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b = nn.Embedding(40, 8), nn.Embedding(40, 8)
        self.names, self.swapped = names, swapped

    def forward(self, x):
        results = (self.a(x), self.b(x))[:: -1 if self.swapped else 1]
        return dict(zip(self.names, results, strict=True)) if self.names else results


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("names", [(), ("start", "end")], ids=["by position", "by name"])
def test_swapped_outputs_fail_in_whatever_order_they_are_asked_for(tmp_path, names, swapped):
    given = list(names or "pq")[:: -1 if names and swapped else 1]
    model = TwoResults(swapped=swapped and not names)
    file = export(tmp_path / "m.onnx", model, tokens(), input_names=["x"], output_names=given)
    with tracediff.record(tmp_path / "b"):
        start(file).run(given[::-1], {"x": tokens().tolist()})
    report = tracediff.compare(run(tmp_path / "a", TwoResults(names)), tmp_path / "b")
    assert report.passed != swapped, report


class Gru(nn.Module):
    def __init__(self, factor=1):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head, self.factor = nn.GRU(8, 32), nn.Linear(32, 4), factor

    def forward(self, x):
        return self.head(self.rnn(x * self.factor)[0])


@pytest.mark.parametrize("factor", [1, 2])
def test_a_recurrent_original_in_the_same_script_does_not_stand_in_for_its_file(tmp_path, factor):
    x = torch.randn(5, 1, 8, generator=torch.Generator().manual_seed(0))
    file = export(tmp_path / "m.onnx", Gru(factor), x, input_names=["x"])
    with tracediff.record(tmp_path / "b"):
        Gru()(x)
        start(file).run(None, {"x": x.numpy()})
    assert tracediff.compare(run(tmp_path / "a", Gru(), x), tmp_path / "b").passed == (factor == 1)


@each_exporter
@pytest.mark.parametrize("is_right", [True, False])
def test_a_group_norm(tmp_path, dynamo, is_right):
    torch.manual_seed(0)
    model, image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)), torch.randn(2, 3, 8, 8)
    for weight in model[1].parameters():
        weight.data.uniform_(0.5, 1.5)
    reference = run(tmp_path / "a", model, image)
    model[1].weight.data *= 1 if is_right else 1.01
    file = export(tmp_path / "m.onnx", model, image, dynamo=dynamo)
    report = tracediff.compare(reference, run_file(tmp_path / "b", file, image))
    assert report.passed == is_right, report


class Pooled(nn.Linear):
    scale = 1.0

    def forward(self, x):
        hidden = super().forward(x)
        return hidden, hidden.tanh().mean(1) * self.scale


def test_a_representation_is_not_taken_for_a_present_cache(tmp_path):
    model, given = Pooled(16, 16), torch.randn(2, 5, 16)
    reference = run(tmp_path / "a", model, given)
    model.scale = 1.5
    file = export(tmp_path / "m.onnx", model, given, output_names=["hidden", "representation"])
    first = tracediff.compare(reference, run_file(tmp_path / "b", file, given)).first_divergence
    assert first.kind == "factor"


@pytest.mark.parametrize("name", ["present.0.key", "presents", "newPastKey", "PAST_0", "kvcache"])
def test_a_cache_is_known_in_any_spelling(tmp_path, name):
    given = torch.randn(2, 5, 16)
    file = export(tmp_path / "m.onnx", Pooled(16, 16), given, output_names=["hidden", name])
    trace = tracediff.open(run_file(tmp_path / "t", file, given))
    assert {entry.slot for entry in trace if entry.cached} == {name}

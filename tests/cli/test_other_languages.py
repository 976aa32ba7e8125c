"""A port in C, or in any language that can write arrays, against a recorded reference."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import tracediff
from tests.cli import staged_port, t5_port
from tracediff.cli import main

pytestmark = pytest.mark.slow

PORT = r"""
#include <math.h>
#include <stdint.h>
#include "plain/tracediff.h"
enum { D = 16, H = 40, V = 50, T = 7 };

static void *load(const char *format, int n) {
    char path[99];
    snprintf(path, sizeof path, format, n);
    FILE *file = fopen(path, "rb");
    void *values = malloc(1 << 14);
    if (!file || !fread(values, 1, 1 << 14, file)) exit(3);
    return fclose(file), values;
}

static void add_product(float *y, const float *w, const float *x, int rows, int columns) {
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c++) y[r] += w[r * columns + c] * x[c];
}

int main(void) {
    int64_t *tokens = (int64_t *)load("plain/inputs/tokens.1x7.i64", 0);
    float *table = (float *)load("plain/weights/embed.weight.50x16.f32", 0);
    for (int t = 0; t < T; t++) {
        float x[D], scores[V] = {0};
        memcpy(x, table + tokens[t] * D, sizeof x);
        for (int n = 0; n < LAYERS; n++) {
            float *gain = (float *)load("plain/weights/blocks.%d.norm.weight.16.f32", n);
            float sum = 0, h[D], wide[H] = {0};
            for (int i = 0; i < D; i++) sum += x[i] * x[i];
            for (int i = 0; i < D; i++) h[i] = gain[i] * x[i] / sqrtf(sum / D + 1e-5f);
            float *up = (float *)load("plain/weights/blocks.%d.up.weight.40x16.f32", n);
            float *down = (float *)load("plain/weights/blocks.%d.down.weight.16x40.f32", n);
            add_product(wide, up, h, H, D);
            for (int i = 0; i < H; i++) wide[i] = fmaxf(wide[i], n == 1 ? FLOOR : 0);
            add_product(x, down, wide, D, H);
            TRACEDIFF_DUMP_AT("layer", n, x, D);
        }
        add_product(scores, (float *)load("plain/weights/head.weight.50x16.f32", 0), x, V, D);
        if (LAYERS == 3) TRACEDIFF_DUMP("scores", scores, V);
    }
}
"""


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    path = tmp_path_factory.mktemp("languages") / "reference"
    words = "record", "-o", path, staged_port.__file__, "reference"
    subprocess.run([sys.executable, "-m", "tracediff", *words], check=True)
    return path


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


@pytest.fixture
def in_c(reference):
    assert command("extract", reference, "Model", "-o", "plain", "--plain").exit_code == 0
    Path("port.c").write_text(PORT)

    def compared(layers=3, floor=0, compiler="cc"):
        settings = f"-DLAYERS={layers}", f"-DFLOOR={floor}", "-Wall", "-Werror"
        subprocess.run([compiler, *settings, "port.c", "-o", "port", "-lm"], check=True)
        subprocess.run(["./port"], check=True)
        return tracediff.compare(reference, "dump")

    return compared


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_a_right_port_passes(in_c, compiler):
    report = in_c(compiler=compiler)
    assert report.passed, str(report)
    assert report.to_dict()["coverage"]["paired"] == 4


def test_a_fault_lies_between_two_dumps(in_c):
    text = str(in_c(floor=0.01))
    assert text.startswith("FAIL  first divergence in blocks.1:output")
    line = 1 + PORT[: PORT.index("TRACEDIFF_DUMP_AT")].count("\n")
    assert f"layer.0 (port.c:{line}), which agrees, and layer.1 (port.c:{line})" in text
    assert "dump blocks.1.down:input [1, 7, 40] (staged_port.py:" in text


def test_a_dump_that_stops_early_is_unfinished_whatever_an_earlier_run_left(in_c, reference):
    assert in_c().passed
    first = in_c(layers=1).first_divergence
    assert (first.kind, first.reference) == ("unfinished", "blocks.1")
    assert command("compare", reference, "dump", "--partial").exit_code == 0
    in_c(layers=2, floor=0.01)
    assert command("compare", reference, "dump", "--partial").exit_code == 1


def test_the_plain_files_read_back_and_are_not_written_over(in_c, reference):
    weights = {entry.name: entry.read() for entry in tracediff.open("plain/weights")}
    assert np.array_equal(weights["head.weight.50x16"], staged_port.weights()["head.weight"])
    assert "Add --force" in command("extract", reference, "Model", "-o", "plain", "--plain").output


def dumped(reference, save, spoil=None):
    """Under other names, with no batch axis, and with a value that the reference never had."""
    recorded = {entry.name: entry.read()[0] for entry in tracediff.open(reference)}
    own = {"z": recorded["embed:output"], "y": np.cos(9 * recorded["embed:output"])}
    own |= {"x": recorded["blocks.0:output"], "w": recorded["blocks.2:output"]}
    own |= {"last": recorded["output"][-1]}
    Path("dump").mkdir()
    for turn, (name, values) in enumerate((own | (spoil(own) if spoil else {})).items()):
        save(f"dump/{name}", values)
        os.utime(next(Path("dump").glob(f"{name}.*")), (turn, turn))
    return tracediff.compare(reference, "dump")


SAVERS = {
    "npy": np.save,
    "untyped": lambda name, x: x.tofile(f"{name}.bin"),
    "shaped": lambda name, x: x.astype("f2").tofile(f"{name}.{'x'.join(map(str, x.shape))}.f16"),
    "fixed": lambda name, x: np.savetxt(f"{name}.txt", x, "%.4f"),
    "general": lambda name, x: np.savetxt(f"{name}.csv", x, "%g", ","),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.04, "fail")])
def test_any_plain_form_pairs_by_its_values(reference, save, factor, verdict):
    report = dumped(reference, save, lambda own: {"w": factor * own["w"]})
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("garbage", [np.zeros_like, lambda x: x[::-1], lambda x: x * np.nan])
def test_a_tensor_that_is_like_nothing_is_still_placed(reference, garbage):
    report = dumped(reference, np.save, lambda own: {k: garbage(own[k]) for k in ("w", "last")})
    assert report.verdict == "fail"
    assert "x, which agrees, and w" in str(report), str(report)
    assert command("compare", reference, "dump", "--partial").exit_code == 1


def test_a_gross_fault_is_placed_though_the_output_is_nearly_right(reference):
    report = dumped(
        reference, np.save, lambda own: {"w": 1.3 * own["w"], "last": 1.01 * own["last"]}
    )
    assert "x, which agrees, and w" in str(report), str(report)


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.lesser = torch.nn.Linear(8, 12), torch.nn.Linear(8, 6)

    def forward(self, x, order):
        results = {name: getattr(self, name)(x) for name in order}
        return results["main"], results["lesser"]


@pytest.mark.parametrize("order", [("main", "lesser"), ("lesser", "main")])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.3, "fail")])
def test_a_right_output_does_not_hide_a_wrong_one(order, factor, verdict):
    torch.manual_seed(0)
    with torch.no_grad(), tracediff.record("heads"):
        first, second = TwoHeads()(torch.randn(3, 8), order)
    Path("dump").mkdir()
    np.save("dump/scores", first.numpy())
    np.save("dump/extra", factor * second.numpy())
    report = tracediff.compare("heads", "dump")
    assert report.verdict == verdict, str(report)


def test_one_branch_that_agrees_does_not_clear_the_others():
    words = "record", "-o", "t5", t5_port.__file__, "reference"
    subprocess.run([sys.executable, "-m", "tracediff", *words], check=True)
    attention = "encoder.block.0.layer.0.SelfAttention"
    recorded = {entry.name.removeprefix(attention): entry for entry in tracediff.open("t5")}
    Path("dump").mkdir()
    np.save("dump/values", recorded[".v:output"].read())
    np.save("dump/mixed", 1.2 * recorded[".o:input"].read())
    text = str(tracediff.compare("t5", "dump"))
    assert "one of 3 tensors" in text  # q, k and the position bias.
    assert "has no parameters" not in text
    np.save("dump/queries", 1.2 * recorded[".q:output"].read())
    assert tracediff.compare("t5", "dump").first_divergence.candidate == "queries"


@pytest.fixture
def llama():
    """The recorded tensors of a small one, by their names within the first layer."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 40, "num_hidden_layers": 2}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
    model.model.embed_tokens.weight.data = model.model.embed_tokens.weight.bfloat16().float()
    with torch.no_grad(), tracediff.record("llama"):
        model(torch.arange(8)[None])
    return {e.name.removeprefix("model.layers.0"): e.read() for e in tracediff.open("llama")}


def report_on(**tensors):
    Path("dump").mkdir(exist_ok=True)
    for turn, (name, values) in enumerate(tensors.items()):
        values.tofile(f"dump/{name}.f32")
        os.utime(f"dump/{name}.f32", (turn, turn))
    return str(tracediff.compare("llama", "dump"))


def test_values_from_a_half_precision_file_are_no_sign_of_the_dumps_type(llama):
    assert "bfloat16" not in report_on(emb=llama["model.embed_tokens:output"])


@pytest.mark.parametrize("right_tokens", [0, 1])
def test_a_layer_that_is_grossly_wrong_blames_no_module_inside_it(llama, right_tokens):
    wrong = llama[":output"] * np.where(np.arange(8) < right_tokens, 1, -1)[:, None].astype("f4")
    text = report_on(emb=llama["model.embed_tokens:output"], res=wrong)
    assert text.startswith("FAIL  first divergence in model.layers.0:output"), text
    assert ("unsure" in text) == (not right_tokens)
    assert "rotary_emb" not in text


def test_the_advice_leads_to_a_wrong_rotation_and_then_to_its_code(llama):
    keys = llama[".self_attn.k_proj:output"]
    turned = np.concatenate([keys[:, :1], keys[:, 1:] + keys[:, 1:, ::-1] / 2], 1)
    given = {"emb": llama["model.embed_tokens:output"]}
    asked = "model.layers.0.self_attn.k_proj:output"
    assert f"dump {asked} [1, 8, 32]" in report_on(**given, k=turned)
    text = report_on(**given, **{asked: keys}, k=turned)
    assert f"{asked}, which agrees, and k" in text, text
    assert "read the code between them" in text


def test_a_tensor_under_the_references_name_is_that_one_however_wrong(llama):
    name = "model.layers.0.self_attn.q_proj:output"
    wrong = {name: -llama[".self_attn.q_proj:output"], "res": -llama[":output"]}
    text = report_on(emb=llama["model.embed_tokens:output"], **wrong)
    assert text.startswith(f"FAIL  first divergence in {name}"), text
    assert "unsure" not in text


def test_a_place_in_the_last_row_is_given_in_the_whole_output(llama):
    last = llama["logits"][0, -1] * np.where(np.arange(40) == 9, 1.5, 1).astype("f4")
    assert "[0, 7, 9]" in report_on(scores=last)


def test_a_wrong_output_after_right_layers_fails_even_in_part(reference):
    dumped(reference, np.save, lambda own: {"last": own["last"][::-1]})
    done = command("compare", reference, "dump", "--partial", "--json", "-")
    assert json.loads(done.stdout)["first_divergence"]["candidate"] == "last"
    assert done.exit_code == 1


@pytest.mark.parametrize("rows", [slice(None), -1])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (-1, "fail")])
def test_a_flat_output_may_have_the_references_name(reference, rows, factor, verdict):
    [output] = (entry.read() for entry in tracediff.open(reference) if entry.name == "output")
    Path("dump").mkdir()
    (factor * output[0, rows]).tofile("dump/output.f32")
    assert tracediff.compare(reference, "dump").verdict == verdict


def test_raw_bfloat16():
    (np.array([1.5, -2], "f4").view("u4") >> 16).astype("u2").tofile("x.bf16")
    [entry] = tracediff.open("x.bf16")
    assert (entry.dtype, entry.read().tolist()) == ("bfloat16", [1.5, -2])


def test_a_shape_that_does_not_fit_is_named():
    np.zeros(5, "f4").tofile("x.2x3.f32")
    with pytest.raises(tracediff.TracediffError, match="5 values, not the 2x3"):
        tracediff.open("x.2x3.f32")


class Scorer(torch.nn.Module):
    """Its body hands back its layer's output only after the pooler has run."""

    class Body(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.pooler = torch.nn.Linear(8, 8), torch.nn.Linear(8, 4)

        def forward(self, x):
            x = self.layer(x)
            return x, self.pooler(x[0])

    def __init__(self):
        super().__init__()
        self.body, self.head = self.Body(), torch.nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.body(x)[1])


@pytest.mark.parametrize(
    ("factor", "said"),
    [(None, "next      body.pooler"), (1, "PASS  no difference"), (-3, "divergence in output")],
)
def test_an_output_of_one_number_pairs_under_any_name(factor, said):
    torch.manual_seed(0)
    model, x = Scorer(), torch.randn(5, 8)
    with torch.no_grad():
        with tracediff.record("scorer"):
            score = model(x)
        Path("dump").mkdir()
        np.save("dump/hidden", model.body.layer(x).numpy())
        os.utime("dump/hidden.npy", (0, 0))
    if factor:
        np.save("dump/score", factor * score.numpy())
    assert said in str(tracediff.compare("scorer", "dump"))

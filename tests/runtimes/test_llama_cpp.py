"""GGUF files, run by llama-cpp-python and by a native build of llama.cpp."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

import tracediff
from benchmarks.ports import decoders, gguf_files
from tests.runtimes.exports import rulings
from tracediff.cli import main

pytestmark = pytest.mark.slow

PROMPT = "Some-words-to-read"  # The random model has no token for a space.
TOKENS = [1, *(3 + ord(character) for character in PROMPT)]


def command(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def program(name):
    """`make test-all` installs conda-forge's build in the environment, unless one is at hand."""
    places = os.pathsep.join([os.environ["PATH"], str(Path(sys.prefix, "llama.cpp", "bin"))])
    found = shutil.which(name, path=places)
    assert found, f"{name} is missing. Run `make llama.cpp`."
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama")


@pytest.fixture(scope="module")
def checkpoint(folder):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    return decoders.random_checkpoint(folder / "checkpoint", "llama", layers=2, **sizes)


@pytest.fixture(scope="module")
def file(folder, checkpoint):
    return gguf_files.write(gguf_files.converted(checkpoint), folder / "model.gguf")


def generated(trace, checkpoint, count, tokens=TOKENS):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    with tracediff.record(trace):
        model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)
    return trace


@pytest.fixture(scope="module")
def reference(folder, checkpoint):
    return generated(folder / "reference", checkpoint, 1)


def completion(file, count=1):
    options = "-n", str(count), "--temp", "0", "-no-cnv", "-t", "1", "--ignore-eos"
    return program("llama-completion"), "-m", str(file), "-p", PROMPT, *options


def roots(trace):
    return [call for call in tracediff.open(trace).calls.values() if call.parent is None]


def test_a_native_build_generates_what_it_would_have_and_passes(
    tmp_path, file, checkpoint, capfdbinary
):
    expected = subprocess.run(completion(file, 4), capture_output=True, check=True).stdout
    assert command("record", "-o", tmp_path / "t", "--exec", *completion(file, 4)).exit_code == 0
    # It prints from a thread that it does not wait for, so a busy machine loses the last words.
    printed = capfdbinary.readouterr().out
    assert len(printed) > len(PROMPT)
    assert printed.startswith(expected) or expected.startswith(printed)
    assert [call.settings["first_position"] for call in roots(tmp_path / "t")] == [0, 19, 20, 21]
    reference = generated(tmp_path / "reference", checkpoint, 4)
    for traces in ((reference, tmp_path / "t"), (tmp_path / "t", reference)):
        report = tracediff.compare(*traces)
        assert report.passed, report
    compared = rulings(reference, tmp_path / "t")
    for name in ("self_attn.q_proj:output", "self_attn:output.0", "mlp:output"):
        assert {f"model.layers.1.{name}", f"model.layers.1.{name}#4"} <= compared.keys()


def test_a_wrong_rope_base_is_blamed_on_its_node(tmp_path, checkpoint, reference):
    conversion = gguf_files.converted(checkpoint)
    conversion.settings["rope.freq_base"] = 5e5
    wrong = gguf_files.write(conversion, tmp_path / "wrong.gguf", "float16")
    assert command("record", "-o", tmp_path / "t", "--exec", *completion(wrong)).exit_code == 0
    first = tracediff.compare(reference, tmp_path / "t").first_divergence
    assert (first.candidate, first.kind) == ("blk.0.attn", "position")
    assert "= ROPE(dims=64, mode=0, freq_base=500000" in first.lines.candidate[0].text


def test_other_token_ids_are_said_first(tmp_path, file, checkpoint):
    reference = generated(tmp_path / "reference", checkpoint, 1, TOKENS[1:])
    words = "--model", file, "--backend", "llama.cpp", "--prompt", PROMPT
    assert command("record", "-o", tmp_path / "t", *words).exit_code == 0
    first = tracediff.compare(reference, tmp_path / "t").first_divergence
    assert (first.stage, first.reference) == ("inputs", "input_ids")


def test_a_programs_own_callback_is_still_called(tmp_path, file, capfd):
    words = program("llama-eval-callback"), "-m", str(file), "-p", PROMPT, "-t", "1"
    assert command("record", "-o", tmp_path / "t", "--exec", *words).exit_code == 0
    assert "MUL_MAT(blk.0.attn_q.weight" in "".join(capfd.readouterr())


def test_a_python_program_is_a_program_too(tmp_path, file, reference):
    """Its libraries are opened with dlopen, and so are not behind the preloaded one."""
    code = f"import llama_cpp; llama_cpp.Llama({str(file)!r}, verbose=False).eval({TOKENS})"
    assert (
        command("record", "-o", tmp_path / "t", "--exec", sys.executable, "-c", code).exit_code == 0
    )
    assert tracediff.compare(reference, tmp_path / "t").passed


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["true"], 2, "-DBUILD_SHARED_LIBS=ON"),
        (["no-such-program"], 2, "there is no program 'no-such-program'"),
        (["sh", "-c", "exit 7"], 7, ""),
        ([], 2, "--exec takes a program"),
    ],
)
def test_a_program_that_cannot_be_recorded_leaves_no_trace(tmp_path, words, status, message):
    result = command("record", "-o", tmp_path / "t", "--exec", *words)
    assert result.exit_code == status and message in result.output
    assert not (tmp_path / "t").exists()


def test_a_build_with_other_tensors_runs_on_and_is_refused(tmp_path):
    (tmp_path / "ggml.c").write_text(
        "unsigned long ggml_tensor_overhead(void) { return 400; }\n"
        "int ggml_backend_sched_graph_compute_async(void *a, void *b) { return 5; }"
    )
    (tmp_path / "main.c").write_text(
        "int ggml_backend_sched_graph_compute_async(void *, void *);\n"
        "int main(void) { return ggml_backend_sched_graph_compute_async(0, 0) - 5; }"
    )
    library, built = tmp_path / "libggml.so", tmp_path / "program"
    subprocess.run(["cc", "-shared", "-fPIC", tmp_path / "ggml.c", "-o", library], check=True)
    subprocess.run(["cc", tmp_path / "main.c", library, "-o", built], check=True)
    result = command("record", "-o", tmp_path / "t", "--exec", built)
    assert result.exit_code == 2 and "lays its tensors out" in result.output


def logits(model):
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (model.n_vocab(),)).copy()


def test_a_script_gets_the_same_logits_during_and_after_recording(tmp_path, file):
    (alone := llama_cpp.Llama(str(file), verbose=False)).eval(TOKENS)
    with tracediff.record(tmp_path / "t"):
        (model := llama_cpp.Llama(str(file), verbose=False)).eval(TOKENS)
    recorded = tracediff.open(tmp_path / "t").entries[-1].read()
    assert logits(model).tobytes() == logits(alone).tobytes() == recorded.tobytes()
    for own in (alone, model):
        own.eval([9])
    assert logits(model).tobytes() == logits(alone).tobytes()


def test_a_prompt_that_is_partly_in_the_cache(tmp_path, file, checkpoint):
    other = [*TOKENS[:10], 50, 60, 70]
    reference = generated(tmp_path / "reference", checkpoint, 1, other)
    with tracediff.record(tmp_path / "t"):
        model = llama_cpp.Llama(str(file), verbose=False)
        for prompt in (TOKENS, other):
            next(model.generate(prompt))
    assert [call.settings["first_position"] for call in roots(tmp_path / "t")] == [0, 10]
    report = tracediff.compare(reference, tmp_path / "t")
    assert report.passed, report


def test_a_model_from_before_the_recording_is_named_as_the_reason(tmp_path, file):
    model = llama_cpp.Llama(str(file), verbose=False)
    refusal = pytest.raises(tracediff.TracediffError, match="loaded before recording began")
    with refusal, tracediff.record(tmp_path / "t"):
        model.eval(TOKENS)


def test_the_reference_replayed_on_a_quantised_files_weights_shows_a_small_fault(
    tmp_path, checkpoint
):
    (script := tmp_path / "reference.py").write_text(
        "import torch, transformers\n"
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(checkpoint)!r})\n"
        f"with torch.no_grad():\n    model(torch.tensor([{TOKENS}]))"
    )
    assert command("record", "-o", tmp_path / "reference", script).exit_code == 0
    for name, base in (("right", 1e4), ("wrong", 2e4)):
        (conversion := gguf_files.converted(checkpoint)).settings["rope.freq_base"] = base
        file = gguf_files.write(conversion, tmp_path / f"{name}.gguf", "Q4_K_M")
        with tracediff.record(trace := tmp_path / name):
            gguf_files.run(file, TOKENS, logits_all=True)
        advice = f"tracediff replay {trace} --isolate --upcast"
        assert advice in str(tracediff.compare(tmp_path / "reference", trace))
        replay = tmp_path / f"{name}-replay"
        assert command(*advice.split()[1:], "-o", replay, script).exit_code == 0
        assert tracediff.compare(trace, replay).passed == (name == "right")
    (port := tmp_path / "port.py").write_text(
        "import llama_cpp\n"
        f"llama_cpp.Llama({str(file)!r}, logits_all=True, verbose=False).eval({TOKENS})"
    )
    checked = command("check", script, port, "-o", tmp_path / "check")
    assert checked.exit_code == 1
    assert "the replay finds a fault" in checked.stderr


def test_a_pretrained_model_gets_the_same_tokens_from_each_backend(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    conversion = gguf_files.converted(decoders.pretrained_checkpoint(name))
    file = gguf_files.write(conversion, tmp_path / "smollm2.gguf", "Q8_0")
    for model, backend in ((name, "torch"), (file, "llama.cpp")):
        words = "--model", model, "--backend", backend, "--generate", 1
        assert command("record", "-o", tmp_path / backend, *words).exit_code == 0
    traces = tmp_path / "torch", tmp_path / "llama.cpp"
    assert tracediff.compare(*traces).passed
    reference = tracediff.open(traces[0])
    compared = {ruling.entry.checksum for ruling in rulings(*traces).values()}
    inner = (e for e in reference if e.role == "output" and e.path and not e.cached)
    outputs = [e for e in inner if not reference.calls[e.call].is_anonymous]
    assert np.mean([entry.checksum in compared for entry in outputs]) > 0.85

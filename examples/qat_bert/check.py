"""Is the MLX port of a pretrained BERT classifier fit for quantisation-aware training?"""

from pathlib import Path

import bert_mlx
import fake_quantization
import mlx.core as mx
import mlx.nn
import numpy as np
import torch
import transformers
from safetensors.torch import save_file

import tracediff

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"  # It scores how well a passage answers a question.
QUESTIONS = ["What do bees make?"] * 2 + ["Where is Oslo?"] * 2
PASSAGES = ["Bees turn nectar into honey.", "Oslo is in Norway."] * 2
FOLDER = Path("traces/qat_bert")


def check(name, in_torch, in_mlx, **options):
    traces = FOLDER / f"{name}-torch", FOLDER / f"{name}-mlx"
    for trace, run in zip(traces, (in_torch, in_mlx), strict=True):
        with tracediff.record(trace, force=True):
            run()
    verdict(name, *traces, **options)


def verdict(name, *traces, **options):
    tracediff.assert_close(*traces, **options)
    print(f"{name}: pass")


def primitives(fake_quantize, to_tensor):
    inputs = {
        "ties": np.arange(-254, 255) / 2,
        "zeros": np.zeros(8),
        "ramp": np.linspace(-3, 1, 99),
    }
    for label, values in inputs.items():
        with tracediff.case(values=label):
            tracediff.kernel(fake_quantize, name="fake_quantize")(to_tensor(values.astype("f4")))


def run_torch():
    with torch.no_grad():
        logits = reference(**{name: torch.tensor(x) for name, x in batch.items()}).logits
    tracediff.log("ranking", logits.reshape(2, 2), "logits")


def run_mlx():
    logits = port(**{name: mx.array(x) for name, x in batch.items()})
    tracediff.log("ranking", logits.reshape(2, 2), "logits")
    return mlx.nn.losses.binary_cross_entropy(logits[:, 0], mx.array([1, 0, 0, 1]))


transformers.logging.disable_progress_bar()
reference = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
batch = tokenizer(QUESTIONS, PASSAGES, padding=True, return_tensors="np")

FOLDER.mkdir(parents=True, exist_ok=True)
given, saved = str(FOLDER / "torch.safetensors"), str(FOLDER / "mlx.safetensors")
save_file(reference.state_dict(), given)
port = bert_mlx.Classifier(reference.config).load_weights(given)
port.save_weights(saved)
verdict("checkpoint", given, saved, tol="all:exact")

check(
    "primitives",
    lambda: primitives(fake_quantization.in_torch, torch.tensor),
    lambda: primitives(fake_quantization.in_mlx, mx.array),
    tol="logits:exact",
)
check("float", run_torch, run_mlx, tol="logits:rtol=1e-4,atol=2e-5,argmax")

fake_quantization.switch_on(reference, port)
check(
    "quantized",
    run_torch,
    lambda: mlx.nn.value_and_grad(port, run_mlx)(),
    stages=["logits", "gradients"],
    tol=["logits:max_abs=1.0,argmax", "gradients:finite,nonzero"],
)

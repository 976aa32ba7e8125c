"""Correct ports, which must pass."""

from collections.abc import Iterator, Sequence

from benchmarks.faults import subjects
from benchmarks.faults.encoder_faults import with_junk_at_padding
from benchmarks.faults.model import ALL, FLOAT32, HALF, Case, Subject
from benchmarks.faults.plants import text
from benchmarks.faults.subjects import decoder, minilm, script
from benchmarks.ports import encoder, pretrained

_NO_FLOAT16 = ("float32", "bfloat16")
_CLIPPED = (
    text(
        "optimizer.step()",
        "nn.utils.clip_grad_norm_(model.parameters(), 0.1)\n    optimizer.step()",
    ),
    text(
        "optimizer.update(model, grads)",
        "optimizer.update(model, optimizers.clip_grad_norm(grads, 0.1)[0])",
    ),
)
_FAST = text("task.LEARNING_RATE", "1e-2")
_RELU = text("nn.GELU()", "nn.ReLU()"), text("nn.gelu(", "nn.relu(")


def cases() -> Iterator[Case]:
    for subject, dtypes in (*_decoders(), *_others(), *_training()):
        yield from (Case(subject, dtype) for dtype in dtypes)


def _decoders() -> Iterator[tuple[Subject, Sequence[str]]]:
    yield decoder("distilgpt2"), ALL
    yield decoder("distilgpt2", "sdpa", backend="sdpa", length=56), ALL
    yield decoder("smollm2", length=12), ALL
    yield decoder("smollm2", "sdpa", backend="sdpa", length=56), ALL
    for model in ("llama", "qwen2", "gpt2", "gemma2", "phi3", "gpt_neox", "mamba"):
        yield decoder(model), ALL
        yield decoder(model, "deep", seed=1, layers=12, length=48), ALL
    yield decoder("llama", "long", length=400), ALL
    yield decoder("llama", "sharp", sharpness=4.0, length=32), ALL
    yield decoder("gpt2", "sharp", sharpness=4.0, length=32), ALL
    yield decoder("llama", "one-token", seed=2, length=1), ALL
    yield decoder("llama", "compiled", backend="compiled", layers=2), _NO_FLOAT16
    yield decoder("qwen2", "cached", chunks=((14,), (6, 5, 1, 1, 1))), ALL
    yield decoder("phi3", "cached", chunks=((10, 1, 1, 1, 1), (4, 6, 2, 1, 1))), ALL
    yield decoder("gemma2", "capped", final_logit_softcapping=2.0), ALL
    yield decoder("mixtral"), FLOAT32
    for seed in range(6):  # Some of these tip a near tie between experts.
        yield decoder("mixtral", f"sdpa-{seed}", backend="sdpa", seed=seed, length=32), ["bfloat16"]
    for model in ("deepseek_v3", "dots1"):  # Their routers add a bias, and choose among groups.
        yield decoder(model), FLOAT32
        yield decoder(model, "sdpa", backend="sdpa", length=32), HALF
    yield decoder("deepseek_v3", "dense", first_k_dense_replace=3, length=40), ALL


def _others() -> Iterator[tuple[Subject, Sequence[str]]]:
    for model in pretrained.MODELS:
        # T5 is known to overflow in float16, and convolutions in it are very slow on a CPU.
        is_text = model in ("gpt2-124m", "distilbert", "bert")
        yield subjects.in_lower_precision(model), ALL if is_text else _NO_FLOAT16
    yield subjects.resnet_with_average_pool(), ALL
    yield minilm(), ALL
    yield minilm("jit", jit=True, sentences=encoder.SENTENCES[::-1]), ALL
    yield minilm("junk-at-padding", model=with_junk_at_padding()), ALL
    yield minilm("bucket", bucket=32), _NO_FLOAT16
    yield minilm("scanned", model=encoder.Encoder(scanned=True)), _NO_FLOAT16
    for build in (subjects.resnet_in_mlx, subjects.resnet_in_linen):
        yield build(), ALL
        yield build("odd-size", seed=1, size=45), ALL


def _training() -> Iterator[tuple[Subject, Sequence[str]]]:
    for framework in ("mlx", "flax"):
        yield script(framework), _NO_FLOAT16
        yield script(framework, "long", seed=1, steps=150, both=(_FAST, _FAST)), _NO_FLOAT16
    yield subjects.checkpointed_dropout(), FLOAT32
    yield script("torch", "autocast", seed=2), ["bfloat16", "float16"]
    yield script("mlx", "clipped", seed=3, both=_CLIPPED), _NO_FLOAT16
    yield script("mlx", "relu", seed=4, both=_RELU), _NO_FLOAT16
    for seed in range(2):
        yield subjects.resnet_training(str(seed), seed=seed), _NO_FLOAT16
    yield decoder("distilgpt2", "gradients", gradients=True, length=10), _NO_FLOAT16
    for model in ("qwen2", "gemma2"):
        yield decoder(model, "gradients", gradients=True, layers=6), ALL

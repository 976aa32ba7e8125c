"""Ports whose loops differ from the reference's: each as it should be, and with faults."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import tracediff
from benchmarks.faults.model import FLOAT32, Case, Fault, Plant, Subject, planted
from benchmarks.ports import loops
from benchmarks.ports.loops import Loop, batches, generating, training, transcribing
from benchmarks.ports.port import Port

_DTYPES = ("float32", "bfloat16")
_WHOLE, _TRAINING = batches([0, 1, 2, 3]), training([[0, 1]], [[2, 3]])
_MLP, _DECODER = "model.layers.1.mlp.up_proj", "model.decoder.layers.1.fc1"


def cases() -> Iterator[Case]:
    for subject, faults in _subjects():
        yield from (Case(subject, dtype) for dtype in _DTYPES)
        yield from planted(subject, faults)


def _subjects() -> Iterator[tuple[Subject, list[Fault]]]:
    for name, ours, theirs, faults in _decoder_loops():
        yield _subject(name, ours, theirs), faults
        held_out = _subject(f"loop-{name}", ours, theirs, loops.gemma2)
        yield replace(held_out, model="gemma2"), faults

    def unshifted(model: Any) -> None:
        model(**loops.padded(loops.TEXTS, left=True) | {"position_ids": None})

    fault = _other("positions-of-padding", unshifted, "activations", "transformer", "inputs")
    yield _subject("left-padded", _WHOLE, batches([0, 1, 2, 3], left=True), loops.gpt2), [fault]

    ahead = _subject("a-step-ahead", transcribing(3), transcribing(4), loops.transcriber)
    yield ahead, [_scaled(_DECODER)]
    spectra = transcribing(2, torch.float64), transcribing(2)
    fault = _other("hop", transcribing(2, hop=101), "inputs", "*input*", "inputs")
    yield _subject("spectrogram", *spectra, loops.transcriber), [fault]

    fault = Fault("scaled", _scaled(_MLP).plant, "logits", "*", [], FLOAT32)
    yield Subject("loop", "served", partial(_port, loops.llama, _WHOLE), _served), [fault]


def _decoder_loops() -> Iterator[tuple[str, Loop, Loop, list[Fault]]]:
    scaled, attention = _scaled(_MLP), "model.layers.0.self_attn"
    yield "sorted", _WHOLE, batches([0, 2], [1, 3]), [scaled]
    yield "filler", _WHOLE, batches([0, 1, 2], [3, 3, 3], length=8), [scaled]
    leaking = partial(loops.packed, attention_mask=torch.ones(1, 18))
    fault = _other("documents-attend", leaking, "activations", attention, "mask")
    yield "packed", _WHOLE, loops.packed, [scaled, fault]

    yield "beams", generating(num_beams=3, use_cache=False), generating(num_beams=3), [scaled]
    drafting = generating(prompt_lookup_num_tokens=2, eos_token_id=2)
    yield "speculative", generating(), drafting, [scaled]

    swapped = training([[2, 3]], [[0, 1]], validates=True)
    fault = _other("batches-swapped", swapped, "inputs", "input_ids", "inputs")
    yield "validation", _TRAINING, training([[1, 0]], [[2, 3]], validates=True), [fault]
    halves = [[0], [1]], [[2], [3]]
    faults = [
        _other("undivided", training(*halves, divides=False), "gradients", "loss", "reduction"),
        _other("clipped", training(*halves, clip=0.5), "optimizer", "*", "optimizer"),
    ]
    yield "micro-batches", _TRAINING, training(*halves), faults


def _subject(
    name: str, ours: Loop, theirs: Loop, build: Callable[[], Any] = loops.llama
) -> Subject:
    return Subject("loop", name, partial(_port, build, ours), partial(_port, build, theirs))


def _port(
    build: Callable[[], Any], loop: Loop, dtype: str = "float32", plant: Plant = lambda _: None
) -> Port:
    """A plant may return a loop to run instead."""
    model = build().to(getattr(torch, dtype))
    changed = plant(model)
    return Port(model, partial(loop if changed in (None, model) else changed, model))


def _served(dtype: str, plant: Plant) -> Port:
    """Only the reply is seen."""
    batch = loops.padded(loops.TEXTS)
    logits = _port(loops.llama, _WHOLE, dtype, plant).model(**batch).logits.detach()
    reply: Callable[..., Any] = tracediff.kernel(lambda **_: {"logits": logits}, name="server")
    return Port(None, lambda: reply(**batch))


def _scaled(path: str) -> Fault:
    def plant(model: Any) -> None:
        model.get_submodule(path).register_forward_hook(lambda _, __, output: output * 1.1)

    return Fault("scaled", plant, "activations", path, ["factor"], _DTYPES)


def _other(name: str, loop: Loop, stage: str, module: str, cause: str) -> Fault:
    return Fault(name, lambda _: loop, stage, module, [cause], _DTYPES)

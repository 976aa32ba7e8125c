"""The ways to run a case. Each is what a user's script would do, and knows nothing of tracediff."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.zoo import cases
from benchmarks.zoo.faults import Fault
from benchmarks.zoo.libraries.recipe import Inputs

_STEPS = 3
_LEARNING_RATE = 1e-3


@dataclass(frozen=True)
class Variant:
    in_bfloat16: bool = False
    autocasts: bool = False
    has_other_kernels: bool = False
    trains: bool = False
    in_mlx: bool = False


VARIANTS = {
    "float32": Variant(),
    "bfloat16": Variant(in_bfloat16=True),
    "autocast": Variant(autocasts=True),
    "kernels": Variant(has_other_kernels=True),
    "training": Variant(trains=True),
    "training-kernels": Variant(trains=True, has_other_kernels=True),
    "training-autocast": Variant(trains=True, autocasts=True),
    "mlx": Variant(in_mlx=True),
}


def run(file: Path, variant: Variant, fault: Fault | None = None) -> Any:
    """Returns the model's outputs. It changes PyTorch's settings, so give it its own process."""
    if variant.in_mlx:
        return _infer_in_mlx(file)
    case = cases.load(file)
    model, inputs = case.model, case.inputs
    if fault:
        fault.plant(model)
    if variant.has_other_kernels:
        _change_kernels(model)
    if variant.in_bfloat16:
        model.to(torch.bfloat16)
        inputs = {name: _in_bfloat16(value) for name, value in inputs.items()}
    torch.manual_seed(0)
    if variant.trains:
        return _train(model, inputs, autocasts=variant.autocasts)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=variant.autocasts):
        return model(**inputs)


def float_tensors(output: Any) -> list[Any]:
    """The floating-point tensors in a model's output, however it nests them."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for item in output for tensor in float_tensors(item)]
    is_wanted = torch.is_tensor(output) and output.is_floating_point() and output.numel()
    return [output] if is_wanted else []


def _in_bfloat16(value: Any) -> Any:
    """A vector holds timesteps, which a diffusion pipeline leaves in float32."""
    return value.bfloat16() if value.is_floating_point() and value.ndim > 1 else value


def _change_kernels(model: Any) -> None:
    """Swaps fused and unfused attention, and puts the channels of convolutions last."""
    if getattr(model, "_supports_sdpa", False):
        with suppress(ValueError):  # A part of the model may have no fused attention.
            model.set_attn_implementation("sdpa")
    else:
        torch.backends.cuda.enable_flash_sdp(False)  # The CPU's kernel heeds this too.
        torch.backends.mha.set_fastpath_enabled(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.to(memory_format=torch.channels_last)


def _train(model: Any, inputs: Inputs, *, autocasts: bool) -> list[Any]:
    """Fits the model's main output to a fixed pattern, with no dropout."""
    model.train()
    for module in model.modules():
        if "Drop" in type(module).__name__:
            module.eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE)
    predictions = []
    for _ in range(_STEPS):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            output = model(**inputs)
        prediction = _main_output(output).float()
        target = torch.arange(prediction.numel()).cos().reshape(prediction.shape)
        loss = torch.nn.functional.mse_loss(prediction, target)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        predictions.append(prediction.detach())
    return predictions


def _main_output(output: Any) -> Any:
    for tensor in float_tensors(output):
        if tensor.requires_grad and tensor.ndim:
            return tensor
    raise ValueError("no output depends on the weights")


def _infer_in_mlx(file: Path) -> Any:
    import mlx.core as mx

    from tracediff_mlx.pretrained import load_model

    model = load_model(file.with_name(cases.CHECKPOINT))
    model.set_dtype(mx.float32)
    tokens = mx.array(cases.load_inputs(file)["input_ids"].tolist())
    logits = model(tokens)
    mx.eval(logits)
    return logits

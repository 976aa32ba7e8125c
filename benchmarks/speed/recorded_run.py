"""python -m benchmarks.speed.recorded_run WAY FOLDER: prints one pass's bytes and best seconds."""

import shutil
import sys
import time
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

import tracediff

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 512
_REPEATS = 3


def plain(model: Any, tokens: Any, _: Path) -> None:
    model(tokens)


def with_tracediff(model: Any, tokens: Any, folder: Path) -> None:
    with tracediff.record(folder):
        model(tokens)


def without_lines(model: Any, tokens: Any, folder: Path) -> None:
    with tracediff.record(folder, no_lines=True):
        model(tokens)


def with_hooks(model: Any, tokens: Any, folder: Path) -> None:
    """The weights, and every module's inputs and outputs. As in a trace, each is saved once."""
    saved, numbers = WeakIdKeyDictionary(), count()

    def save(*values: object) -> None:
        for tensor in tree_leaves(values):
            if isinstance(tensor, torch.Tensor) and tensor not in saved:
                saved[tensor] = True
                np.save(folder / f"{next(numbers)}.npy", tensor.detach().numpy())

    folder.mkdir()
    save(*model.parameters(), *model.buffers())
    hooks = [module.register_forward_hook(save, with_kwargs=True) for module in model.modules()]
    model(tokens)
    for hook in hooks:
        hook.remove()


def with_torchlens(model: Any, tokens: Any, _: Path) -> None:
    import torchlens

    torchlens.trace(model, tokens)


def main(way: str, folder: Path) -> None:
    ways = {"plain": plain, "tracediff": with_tracediff, "hooks": with_hooks}
    run = (ways | {"torchlens": with_torchlens, "no-lines": without_lines})[way]
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32).eval()
    model.config.use_cache = False
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, _TOKENS))
    _forget_peak_memory()
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        with torch.no_grad():
            run(model, tokens, folder / way)
        times.append(time.perf_counter() - start)
        size = sum(file.stat().st_size for file in (folder / way).rglob("*") if file.is_file())
        shutil.rmtree(folder / way, ignore_errors=True)
    print(size, min(times))


def _forget_peak_memory() -> None:
    """Loading the weights takes more than running them, and would hide what recording adds."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

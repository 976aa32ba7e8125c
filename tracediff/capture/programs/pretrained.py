"""`--model`: runs a pretrained model on a prompt, in whichever recorder's framework was chosen."""

import atexit
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from tracediff.capture import api
from tracediff.capture.recorder import installed_recorders
from tracediff.errors import TracediffError, install_command, unknown
from tracediff.scratch import scratch_folder
from tracediff.trace.dtypes import Array

DEFAULT_PROMPT = (
    "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."
)
OPTIONAL = ("layers", "padded", "length")
_DTYPE_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


@dataclass(frozen=True)
class Batch:
    """Rows of token ids that a model is given at once."""

    rows: Sequence[list[int]]
    generate: int = 0
    """How many greedy tokens to feed back after them."""
    pads_left: bool = False

    @property
    def tokens(self) -> Array:
        """Any token serves as padding, since the mask hides it."""
        tokens = np.full(self.mask.shape, self.rows[0][0])
        tokens[self.mask == 1] = np.concatenate(self.rows)
        return tokens

    @property
    def mask(self) -> Array:
        lengths = np.array([[len(row)] for row in self.rows])
        mask = (np.arange(lengths.max()) < lengths).astype(np.int64)
        return mask[:, ::-1].copy() if self.pads_left else mask

    @property
    def positions(self) -> Array:
        return np.asarray(self.mask.cumsum(-1) - 1).clip(0)

    def apart(self, reason: str) -> list["Batch"]:
        """Each row on its own, for a model that takes no padding. The report will say so."""
        if len(self.rows) > 1 and api.active:
            api.active.note(f"not reached: padding. The batch's rows ran apart, as {reason}")
        return [Batch([row], self.generate) for row in self.rows]


@dataclass(frozen=True)
class PretrainedRun:
    model: str
    """A name on the Hugging Face hub, or a folder."""
    dtype: str = "float32"
    device: str | None = None
    prompt: str = DEFAULT_PROMPT
    generate: int = 0
    """How many greedy tokens to feed back after the prompt, each in one call with a KV cache."""
    # A recorder is given these only if its `pretrained_options` name them.
    layers: int | None = None
    """How many of the model's first layers to load."""
    padded: str | None = None
    """The side on which a further batch is padded."""
    length: int | None = None
    """That of a further, long prompt."""

    def batches(self, prompt: list[int]) -> Iterator[Batch]:
        """The prompt's tokens, and then the further inputs that are made of them."""
        yield Batch([checked_prompt(prompt)], self.generate)
        first, rest = prompt[:1], prompt[1:] or prompt
        if self.padded:
            rows = first + rest[::-1], (first + rest[len(rest) // 2 + 1 :])
            yield Batch(rows, pads_left=self.padded == "left")
        if self.length:
            drawn = random.Random(0).choices(rest, k=self.length - 1)
            yield Batch([first + drawn], self.generate)


Forward = Callable[[], object]


def load(backend: str, run: PretrainedRun) -> Forward:
    """Load the model, and return the function that runs it."""
    recorders = installed_recorders()
    loaders = {name: r.pretrained for name, r in recorders.items() if r.pretrained}
    if backend not in loaders:
        raise unknown("backend", backend, loaders)
    for option in OPTIONAL:
        if getattr(run, option) and option not in recorders[backend].pretrained_options:
            raise TracediffError(f"--backend {backend} does not take --{option}. Leave it out.")
    dtype = _DTYPE_SPELLINGS.get(run.dtype.lower(), run.dtype.lower())
    if dtype not in _DTYPE_SPELLINGS.values():
        raise unknown("dtype", dtype, _DTYPE_SPELLINGS.values())
    try:
        loader: Callable[[PretrainedRun], Forward] = resolve_name(loaders[backend])
    except ImportError as error:
        raise TracediffError(
            f"--backend {backend} needs {error.name or error}, which is not installed. "
            f"Run: {install_command(*recorders[backend].pretrained_extras or (backend, 'hf'))}"
        ) from None
    what = f"{run.model} with --backend {backend}"
    with _as_bad_input(f"cannot load {what}", "--model and --device"):
        forward = loader(replace(run, dtype=dtype))

    def checked_forward() -> object:
        with _as_bad_input(f"cannot run {what}", "--prompt, --generate and --dtype"):
            return forward()

    return checked_forward


def checked_prompt(token_ids: list[int]) -> list[int]:
    if not token_ids:
        raise TracediffError("the prompt has no tokens. Give some text with --prompt.")
    return token_ids


def folder_until_exit() -> Path:
    """Room for a shortened copy of a model."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(scratch_folder())


@contextmanager
def _as_bad_input(what: str, options: str) -> Iterator[None]:
    """These libraries raise every kind of error for a model that they cannot handle."""
    try:
        yield
    except TracediffError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0].rstrip(".:") or type(error).__name__
        raise TracediffError(f"{what}: {first_line}. Check {options}.") from None

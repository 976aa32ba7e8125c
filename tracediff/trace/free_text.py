"""Keeps a program's free text out of all that is written, since any of it may be a secret.

No list of suspicious names could be complete, so text is kept only where it is known to be safe.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from tracediff.trace.dtypes import dtype_named
from tracediff.trace.journal import Record
from tracediff.trace.model import CASE, LAUNCH, Setting, Settings, Trace

HIDDEN = "<hidden>"
"""Stands for each argument of a recorded program."""
_MODEL_OPTIONS = (
    *("--model", "--backend", "--dtype", "--device"),
    *("--generate", "--layers", "--padded", "--length"),
)
_VOCABULARY = re.compile(
    """
    inf | -inf | nan | none | auto | default | true | false | left | right | cpu | cuda | mps
    | same | valid | causal | full | zeros | constant | edge | reflect | replicate | circular
    | mean | sum | max | min | avg | batchmean | cls | first | last | token
    | nearest(-exact)? | (bi|tri)?linear | (bi)?cubic | area
    | tanh | sigmoid | softmax | softplus | identity | exact | precise | fast | silu | swish | mish
    | (leaky_)?relu[26]? | (quick_)?gelu(_new|_fast|_approx|_pytorch_tanh)? | (swi|ge)?glu | s?elu
    | lstm | gru | rnn_(tanh|relu) | (layer|rms|batch|group)_?norm | pre | post
    | eager | sdpa | flash_attention_[2-4] | flex_attention | (full|sliding)_attention
    | absolute | relative(_key(_query)?)? | rope | rotary | alibi | dynamic | yarn
    | affine | symmetric | nchw | nhwc | channels_(first|last) | (fp|bf|tf)(8|16|32|64)
    | high(est)? | medium | ieee | strong_wolfe
    """,
    re.VERBOSE | re.IGNORECASE,
)
_DIGEST = re.compile(r"<text [0-9a-f]{4}>")
_EXIT_MESSAGE = re.compile(r"(?<=exited with status )(?!-?\d+\Z).*", re.DOTALL)


def concealed(trace: Trace) -> Trace:
    """A trace as it may be shown. The first release stored free text as it was."""
    return replace(
        trace,
        calls={
            n: replace(c, settings=concealed_settings(c.settings)) for n, c in trace.calls.items()
        },
        optimizer_runs=[
            replace(r, settings=concealed_settings(r.settings)) for r in trace.optimizer_runs
        ],
        environment=_environment(trace.environment),
        ending=_ending(trace.ending),
    )


def concealed_record(record: Record) -> Record:
    """A record as it may be stored."""
    kind, fields = record
    if kind == "environment":
        return kind, _environment(fields)
    if kind == "end":
        return kind, fields | {"reason": _ending(fields.get("reason", ""))}
    if kind in ("call", "settings", "optimizer") and "settings" in fields:
        return kind, fields | {"settings": concealed_settings(fields["settings"])}
    return record


def concealed_settings(settings: Settings) -> Settings:
    """Labels are given in order to be shown, and how a kernel was run is the recorder's word."""
    return {
        key: value if key.startswith((CASE, LAUNCH)) else _setting(value)
        for key, value in settings.items()
    }


def _setting(value: Setting) -> Setting:
    if isinstance(value, list):
        return list(map(_setting, value))
    if not isinstance(value, str) or not value or is_safe(value):
        return value
    # Enough to tell two texts apart, and far too little to work one out from.
    digest = blake2b(value.lower().encode(errors="surrogatepass"), digest_size=2)
    return f"<text {digest.hexdigest()}>"


def is_safe(text: str) -> bool:
    """Whether a text is a word of the field, such as `bicubic`, and so no secret."""
    is_word = _VOCABULARY.fullmatch(text) or _DIGEST.fullmatch(text)
    return bool(is_word) or dtype_named(text).kind != "opaque"


def _environment(facts: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in facts.items() if name != "command"}
    if isinstance(words := kept.get("program"), list):
        kept["program"] = _program(words)
    return kept


def _program(words: list[Any]) -> list[Any]:
    """What was run stays: the script, the module, or the model and how it was loaded."""
    if words[:1] == ["--model"]:
        return [
            word if n % 2 == 0 or words[n - 1] in _MODEL_OPTIONS else HIDDEN
            for n, word in enumerate(words)
        ]
    kept = 2 if words[:1] == ["-m"] else 1
    return [*words[:kept], *[HIDDEN] * len(words[kept:])]


def _ending(reason: str) -> str:
    """`sys.exit` takes a message too, and then means status 1."""
    return _EXIT_MESSAGE.sub("1", reason)

"""Chooses what `check --model` gives a model beside its prompt, and says what is not reached.

One short prompt uses no mask, no cache and no window, and that is where ports go wrong.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracediff.capture.programs.model_config import ModelConfig
from tracediff.capture.recorder import installed_recorders
from tracediff.text import counted, listed

_GENERATED = 2
_BEYOND_WINDOW = 4
_MOST_BYTES = 1 << 30
"""What a long prompt may add to each trace."""


@dataclass
class ModelInputs:
    options: dict[str, object] = field(default_factory=dict)
    """Those of `record` that both sides get."""
    reached: list[str] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)

    @classmethod
    def chosen(cls, given: Mapping[str, Any]) -> "ModelInputs":
        """`given` are the user's options, which hold wherever they say something."""
        found, backends = cls(), given["backend"]
        config = next(filter(None, map(ModelConfig.of, given["model"])), None)
        if config is None:
            found.unreached.append("padding and any window, as the model has no config.json")
            config = ModelConfig({})
        generate = _GENERATED * config.generates if given["generate"] is None else given["generate"]
        if generate:
            found._add("generate", generate, f"{counted(generate, 'token')} through the cache")
        side = given["padded"] or ("left" if config.generates else "right")
        if side != "none" and (config.values or given["padded"]):
            found._add("padded", side, f"a batch padded on the {side}", backends)
        found._add_long_prompt(config, generate, given)
        return found

    def _add_long_prompt(
        self, config: ModelConfig, generate: int, given: Mapping[str, Any]
    ) -> None:
        most = _MOST_BYTES // max(config.bytes_per_token(given["layers"]), 1)
        most = min(most, (config.most_tokens or most) - generate)
        beyond = (size + _BEYOND_WINDOW for size in config.windows.values())
        cheap = max((length for length in beyond if length <= most), default=0)
        if length := cheap if given["length"] is None else given["length"]:
            self._add("length", length, f"a prompt of {length:,} tokens", given["backend"])
        self.unreached += [
            f"{name} = {size:,}, which needs --length {size + _BEYOND_WINDOW}"
            for name, size in config.windows.items()
            if size >= length
        ]

    def _add(self, option: str, value: object, text: str, backends: Sequence[str] = ()) -> None:
        recorders = installed_recorders()
        known = (name for name in dict.fromkeys(backends) if name in recorders)
        if unable := [name for name in known if option not in recorders[name].pretrained_options]:
            self.unreached.append(f"{text}, which {listed(unable)} does not take")
        else:
            self.options[option] = value
            self.reached.append(text)

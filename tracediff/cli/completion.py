"""The kinds of argument that a shell can complete. Each command checks the values itself."""

from pathlib import Path

import click
from click.shell_completion import CompletionItem

from tracediff.trace.stages import Stage


class Suggested(click.types.StringParamType):
    def __init__(self, name: str, *words: str) -> None:
        self.name, self._words = name, words

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(word) for word in self._words if word.startswith(incomplete)]


PATH = click.Path(readable=False, path_type=Path)
PATH_OR_URL = click.Path(readable=False)
STAGE = Suggested("stage", *Stage)
BACKEND = Suggested("backend", "torch", "mlx", "onnx", "llama.cpp")
DTYPE = Suggested("dtype", "float32", "bfloat16", "float16", "float64")

"""A program to run, and how to read one from a line as it would be typed."""

# A word is text until it is known to be a path, and may be too long for one.
# ruff: noqa: PTH111, PTH113, PTH207

import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tracediff.capture.programs.launcher import check_script
from tracediff.errors import TracediffError
from tracediff.trace.journal import journals
from tracediff.version import VERSION

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s'"\\])+""", re.DOTALL)
_OPERATOR = re.compile(r"[|&;<>]+|\n")
_SUBSTITUTION = re.compile(r"`|\$(?=[A-Za-z_{(])")
_BEFORE_PROGRAM = re.compile(r"[A-Za-z_]\w*=|env (?!-)")
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_PYTHON_FLAG = re.compile(r"-[bBOqsu]+|-[WX].*")


@dataclass(frozen=True)
class Command:
    """A program with its arguments and environment variables."""

    words: Sequence[str]
    """As `record` and `replay` take them, after their own options."""
    variables: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()
    """Python's own options, such as `-O`."""
    python: str = sys.executable

    @classmethod
    def parse(cls, text: str, side: str) -> "Command":
        """From `[env] [NAME=VALUE]... [python [FLAG]...] PROGRAM [ARG]...`.

        An error names the `side` and never quotes the line, which may hold a secret.
        """
        words = [text] if os.path.isfile(text) else list(_words(text, side))
        variables = _take_variables(words)
        is_python = bool(words) and bool(_PYTHON.fullmatch(Path(words[0]).name))
        python = _interpreter(words[0], side) if is_python else sys.executable
        flags = _take_flags(words := words[1:]) if is_python else ()
        if words in ([], ["-m"]):
            raise TracediffError(f'the {side} names no program. Give one, as in "a.py --seed 0".')
        if words[0].startswith("-m"):
            module = filter(None, [words[0].removeprefix("-m")])
            return cls(["-m", *module, *words[1:]], variables, flags, python)
        if words[0].startswith("-"):
            raise TracediffError(
                f"the {side} gives Python the option {words[0][:2]}, which `check` does not take. "
                "Give a script, or -m MODULE."
            )
        if not is_python and _is_native(words):
            return cls(["--exec", *words], variables)
        if journals(Path(words[0])):
            raise TracediffError(f"{words[0]} is a trace, not a program. Use `tracediff compare`.")
        check_script(words[0])
        return cls(words, variables, flags, python)

    @property
    def is_users_code(self) -> bool:
        """False for `--model`, which only tracediff's own code runs."""
        return not self.words[0].startswith("--model")

    @property
    def is_plain(self) -> bool:
        """Whether its words alone say how to run it."""
        return not (self.variables or self.flags) and self.python == sys.executable

    def line(self, *, with_arguments: bool) -> str:
        """As `check` takes it. No variable's value is ever in it."""
        words = [word for word in self.words if word != "--exec"]
        named = len(words) if with_arguments else 1 + (words[0] == "-m")
        python = [] if self.python == sys.executable and not self.flags else [self.python]
        return " ".join(
            [
                *(f"{name}=<its value>" for name in self.variables),
                shlex.join([*python, *self.flags, *words[:named]]),
                *["<its arguments>"] * (len(words) > named),
            ]
        )

    def under(self, *subcommand: object) -> list[str]:
        """The process that runs it under one of tracediff's commands."""
        return [self.python, *self.flags, "-m", "tracediff", *map(str, subcommand), *self.words]


def _words(text: str, side: str) -> Iterator[str]:
    """The words that a shell would make of the line, unless it asks for more of a shell."""
    text = text.replace("\\", "\\\\") if os.name == "nt" else text.replace("\\\n", "")
    try:
        shlex.split(text)
    except ValueError as error:
        raise TracediffError(f"cannot read the {side}: {str(error).lower()}.") from None
    if operator := _OPERATOR.search(re.sub(_QUOTED, "", text.strip(), flags=re.DOTALL)):
        raise TracediffError(
            f"the {side} holds the shell's {operator[0]!r}, but `check` runs one program and no "
            "shell. Put that outside the quotes, or quote it again if it is an argument."
        )
    for typed in _WORD.findall(text):
        expandable = re.sub(_QUOTED, _if_in_double_quotes, typed, flags=re.DOTALL)
        if sign := _SUBSTITUTION.search(expandable):
            raise TracediffError(
                f"the {side} holds the shell's {sign[0]!r}, but `check` runs no shell. Put the "
                "program in double quotes, so that your own shell fills it in."
            )
        [word] = shlex.split(typed)
        word = os.path.expanduser(word) if typed.startswith("~") else word
        is_bare = not re.search(_QUOTED, typed)
        yield from (is_bare and sorted(glob.glob(word))) or [word]


def _if_in_double_quotes(quoted: re.Match[str]) -> str:
    return re.sub(r"\\.", "", quoted[0]) if quoted[0].startswith('"') else ""


def _interpreter(word: str, side: str) -> str:
    """A plain `python` is our own. Another must have this version of tracediff."""
    if word in ("python", "python3", sys.executable):
        return sys.executable
    if (found := shutil.which(word)) is None:
        raise TracediffError(f"there is no {word} to run the {side} with.")
    asked = [found, "-c", "import tracediff; print(tracediff.__version__)"]
    version = subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    if version != VERSION:
        has = f"tracediff {version}, not {VERSION}" if version else "no tracediff"
        raise TracediffError(
            f"{word}, which runs the {side}, has {has}. Install this version there too."
        )
    return str(Path(found).absolute())  # Not resolved: the link is what makes it an environment.


def _take_variables(words: list[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    while words and _BEFORE_PROGRAM.match(" ".join(words)) and not os.path.isfile(words[0]):
        name, is_assignment, value = words.pop(0).partition("=")
        variables |= {name: os.path.expanduser(value)} if is_assignment else {}
    return variables


def _take_flags(words: list[str]) -> tuple[str, ...]:
    flags = []
    while words and _PYTHON_FLAG.fullmatch(words[0]):
        count = 2 if words[0] in ("-W", "-X") else 1
        flags += words[:count]
        del words[:count]
    return tuple(flags)


def _is_native(words: Sequence[str]) -> bool:
    """Whether the first word is a compiled program. One that only starts Python is refused."""
    name = Path(words[0]).name
    if name.endswith(".py"):
        return False
    path = shutil.which(words[0])
    is_compiled = path is not None and not _has_shebang(Path(path))
    is_own_script = os.path.isfile(words[0]) and not is_compiled and name != "torchrun"
    starts_python = any(_PYTHON.fullmatch(Path(x).name) or x.endswith(".py") for x in words[1:])
    if starts_python and not is_own_script:
        way_out = f"Leave it out, or run `tracediff check` under {name}"
        raise TracediffError(
            f"`check` starts Python itself, and cannot do that through {name}. "
            f"{'Write `-m torch.distributed.run` for it' if name == 'torchrun' else way_out}."
        )
    return is_compiled


def _has_shebang(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"#!"

"""Small helpers for text that people read and write."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def printable(text: str) -> str:
    """Spell out control characters, so that a tensor's name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def clipped(text: str, most: int) -> str:
    """At most this many characters. Both ends of a long name tell something, so the middle goes."""
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}…{text[-half:]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def dotted(*parts: object) -> str:
    """Join the parts of a path, of which some may be empty."""
    return ".".join(filter(None, map(str, parts)))


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:  # Anything larger would round to 1e+03.
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def several(values: Iterable[str]) -> tuple[str, ...]:
    """One string stands for a list of one, not for its letters."""
    return (values,) if isinstance(values, str) else tuple(values)


def selects(pattern: str, name: str) -> bool:
    """A glob selects a name that it matches, and all that is inside a module that it matches."""
    # Also as plain text, because a glob would read the brackets of `layers[0]` as a choice.
    return (
        name == pattern
        or name.startswith((f"{pattern}.", f"{pattern}/"))
        or fnmatchcase(name, pattern)
        or fnmatchcase(name, f"{pattern}[./]*")
    )

"""Turns text into results: its numbers under their labels, and digests of its words.

Any text may be a secret, so none is kept. A label is a digest of the words on a number's line.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from hashlib import blake2b

import numpy as np

from tracediff.grouping import grouped
from tracediff.trace.dtypes import Array

_DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?%?"
_NUMBER = rf"(?<![\w.])(?:{_DECIMAL}|-?inf|nan|True|False)(?!\.?\d|\w)"
"""Not the digits inside a word, which may be a key."""
_NUMBERS = re.compile(_NUMBER)
_ITEMS = re.compile(rf"\[(?:[\s,\[\]]|\.\.\.|(?>{_NUMBER}))*\]|{_NUMBER}|\n")
_WORDS = re.compile(r"[^\W\d_]+|[^\s\x00-\x7f]")
_FLAGS = {"True": "1", "False": "0"}
_MOST_LABELS = 256
_MOST_PLACES = 64
_LONGEST_WHOLE_NUMBER = 12


@dataclass(frozen=True)
class Series:
    """What stands at one place in all the lines that have the same words."""

    label: str
    """Empty for lines with no words."""
    place: int
    values: Array
    resolution: float
    """The last digit's worth, which bounds what printing has lost."""
    is_array: bool
    """Whether it was printed in brackets."""
    is_abridged: bool


@dataclass(frozen=True)
class _Line:
    words: str
    items: Sequence[str]


def series_in(text: str) -> Iterator[Series]:
    lines = [line for line in _lines(text) if line.items]
    labels = set(list(dict.fromkeys(line.words for line in lines))[:_MOST_LABELS])
    for words, alike in grouped(lines, lambda x: x.words if x.words in labels else "").items():
        placed = ((min(n, _MOST_PLACES), x) for line in alike for n, x in enumerate(line.items))
        for place, found in grouped(placed, lambda item: item[0]).items():
            items = [item for _, item in found]
            if numbers := _NUMBERS.findall(" ".join(items)):
                label = words and f"{digest(words):04x}"
                is_abridged = any("..." in item for item in items)
                yield Series(label, place, *_values(numbers), items[0][0] == "[", is_abridged)


def words_in(texts: Iterable[str]) -> Array:
    """A digest of each text's words, whatever numbers stand between them."""
    return np.array([digest(" ".join(x.words for x in _lines(text))) for text in texts], np.int32)


def digest(text: str) -> int:
    """Enough to tell two texts apart, and far too little to work one out from."""
    return int(blake2b(text.encode(errors="surrogatepass"), digest_size=2).hexdigest(), 16)


def _lines(text: str) -> Iterator[_Line]:
    """An array in brackets is one item, however many lines it takes."""
    words: list[str] = []
    items: list[str] = []
    start = 0
    for match in _ITEMS.finditer(text + "\n"):
        words += _WORDS.findall(text[start : match.start()])
        start = match.end()
        if match[0] != "\n":
            items.append(match[0])
        elif words or items:
            yield _Line(" ".join(words), items)
            words, items = [], []


def _values(numbers: Sequence[str]) -> tuple[Array, float]:
    numbers = [
        _FLAGS.get(x) or (x[:-1] + "e-2" if _is_share(x) else x.rstrip("%")) for x in numbers
    ]
    if all(x.lstrip("+-").isdecimal() and len(x) <= _LONGEST_WHOLE_NUMBER for x in numbers):
        return np.array(list(map(int, numbers))), 0.0
    values = np.array(list(map(float, numbers)))
    finite = np.flatnonzero(np.isfinite(values))
    if not finite.size:
        return values, 0.0
    # Trailing zeros may have been dropped, so the longest number tells how many digits there are.
    largest = finite[np.argsort(-np.abs(values[finite]))[:_MOST_PLACES]]
    exponents = (int(Decimal(numbers[n]).as_tuple().exponent) for n in largest)
    return values, 10.0 ** min(*exponents, 0)


def _is_share(number: str) -> bool:
    return number.endswith("%") and "e" not in number.lower()

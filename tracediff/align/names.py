"""Names as evidence: the same path, give or take a root prefix and punctuation."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

Words = tuple[str, ...]

_LONGEST_PREFIX = 3
# What the frameworks call the same attribute of a layer.
_SYNONYMS = {
    **dict.fromkeys(["kernel", "scale", "embedding", "gamma", "gain", "w"], "weight"),
    **dict.fromkeys(["beta", "offset", "b"], "bias"),
    "running_mean": "mean",
    "running_var": "var",
}


@lru_cache(maxsize=1 << 16)
def words(path: str) -> Words:
    """`layers_0/mlp` and `layers.0.mlp` have the same words."""
    return tuple(filter(None, re.split(r"[./]|_(?=\d+(?:[./]|$))", path)))


def attribute(name: str) -> str:
    """The last word of a weight's name, in one spelling for all frameworks."""
    last = name[max(name.rfind("."), name.rfind("/")) + 1 :]
    return _SYNONYMS.get(last, last)


def without_numbers(path: str) -> str:
    return re.sub(r"\d+", "#", path)


def type_words(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower()).removesuffix("activation")


def order_by_stems(paths: Sequence[str], others: Sequence[str]) -> list[int] | None:
    """For each of some sibling modules, the index of its counterpart. None if names do not tell.

    `wq, wk, wv` against `key_proj, value_proj, query_proj` gives `[2, 0, 1]`.
    """
    own, other_stems = _stems(paths), list(enumerate(_stems(others)))
    found = [
        [n for n, b in other_stems if a and b and (a.startswith(b) or b.startswith(a))] for a in own
    ]
    order = [matches[0] for matches in found if len(matches) == 1]
    return order if sorted(order) == list(range(len(others))) else None


def _stems(paths: Sequence[str]) -> list[str]:
    """The paths, without the beginning and the end that they all share."""
    start, end = _shared_start(paths), _shared_start([path[::-1] for path in paths])
    return [path[start : len(path) - end].lower() for path in paths]


def _shared_start(texts: Sequence[str]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))))


@dataclass(frozen=True)
class Prefixes:
    """The reference's paths begin with one prefix where the candidate's begin with another."""

    reference: Words = ()
    candidate: Words = ()

    @classmethod
    def between(cls, reference: Iterable[str], candidate: Iterable[str]) -> "Prefixes":
        """The prefixes under which most paths are the same."""
        starts: dict[Words, list[Words]] = {}
        for path in dict.fromkeys(map(words, candidate)):
            for prefix, rest in _splits(path):
                starts.setdefault(rest, []).append(prefix)
        votes = Counter(
            (prefix, other)
            for path in dict.fromkeys(map(words, reference))
            for prefix, rest in _splits(path)
            # An ending that every layer has says nothing, and would take quadratic time.
            if len(starts.get(rest, ())) <= _LONGEST_PREFIX
            for other in starts.get(rest, ())
        )
        best = max(votes, key=lambda p: (votes[p], -len(p[0] + p[1])), default=((), ()))
        return cls(*best)

    def translations(self, path: str) -> list[Words]:
        """What the candidate may call a path of the reference, likeliest first."""
        own = words(path)
        if own[: len(self.reference)] == self.reference:
            return list(dict.fromkeys([self.candidate + own[len(self.reference) :], own]))
        return [own]


def _splits(path: Words) -> list[tuple[Words, Words]]:
    return [(path[:n], path[n:]) for n in range(min(_LONGEST_PREFIX + 1, len(path)))]

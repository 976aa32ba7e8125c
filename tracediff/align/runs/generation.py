"""Matches the tokens of two generations: each with the one that comes after the same tokens."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from tracediff.align.model import Shortfall, TokenMismatch
from tracediff.align.padding import Padding
from tracediff.align.runs.histories import Histories, Token
from tracediff.align.runs.model import ModelRun, Row, RowLink, RunMatches
from tracediff.grouping import grouped
from tracediff.text import counted


def match_generations(
    ref: Sequence[ModelRun], cand: Sequence[ModelRun], contexts: Mapping[Row, int]
) -> RunMatches | None:
    """None unless a side generates. Where the prompts differ, tokens pair by their place."""
    for padding in Padding:
        a, b = (Histories(runs, padding) for runs in (ref, cand))
        if not (a.tokens and b.tokens and (a.is_generation or b.is_generation)):
            return None
        if (
            found := _Matching(a, b, {} if padding is Padding.KEPT else contexts).matches()
        ) is not None:
            return found
    return _Matching(Histories(ref), Histories(cand), None).matches()


class _Matching:
    """Gives each token of the reference's generations the candidate's that ends the same text."""

    def __init__(self, ref: Histories, cand: Histories, contexts: Mapping[Row, int] | None) -> None:
        """With no `contexts`, nothing counts but the order of the texts and of their tokens."""
        self._sides, self._is_by_place = (ref, cand), contexts is None
        self._texts = _texts(self._sides, contexts)
        self._partners: dict[Token, Token] = {}
        self._taken: set[Token] = set()
        rivals = grouped(cand.tokens, self._texts.__getitem__)
        for token in reversed(ref.tokens):  # A text's last token tells best which row it is.
            if token not in self._partners and (own := rivals.get(self._texts[token])):
                self._pair(token, self._best(token, own))

    def matches(self) -> RunMatches | None:
        """None if the prompts differ."""
        ref, cand = self._sides
        found = RunMatches(is_generation=True)
        following = grouped((t for t in cand.tokens if not t.is_draft), self._text_before)
        known = {self._texts[token] for token in ref.tokens}
        strays = grouped(
            (t for t in cand.tokens if self._texts[t] not in known and not t.is_draft),
            lambda token: token.depth,
        )
        for token in [t for t in ref.tokens if self._is_first_lone(t)]:
            siblings = following.get(self._text_before(token), [])
            rival = min(siblings, key=self._taken.__contains__, default=None)
            others = strays.get(token.depth, []) if ref.has_beams or cand.has_beams else []
            is_in_prompt = token.before is None or (rival and (token.is_prompt or rival.is_prompt))
            if is_in_prompt and not self._is_by_place:
                return None
            if same := next((t for t in others if t.value == token.value), None):
                self._partners[token] = same  # One side has mixed its beams up, which will show.
            elif token.before and (rival := rival or next(iter(others), None)):
                found.token_mismatches.append(
                    _mismatch(token, rival, has_same_past=rival in siblings)
                )
            elif missing := self._missing_from(token):
                lacking = f"the last {counted(len(missing), 'token')}"
                found.shortfalls[:] = [Shortfall(missing[-1].row.run.call, lacking)]
        found.links = list(self._links())
        found.token_mismatches.sort(key=lambda mismatch: mismatch.position)
        return found

    def _best(self, token: Token, rivals: Sequence[Token]) -> Token:
        return min(
            reversed(rivals), key=lambda t: (t in self._taken, t.row.index != token.row.index)
        )

    def _pair(self, ref: Token, cand: Token) -> None:
        for token, partner in zip(ref.history(), cand.history(), strict=True):
            if token in self._partners:
                return
            self._partners[token] = partner
            self._taken.add(partner)

    def _text_before(self, token: Token) -> int | None:
        return self._texts[token.before] if token.before else None

    def _is_first_lone(self, token: Token) -> bool:
        is_reached = token.before is None or token.before in self._partners
        return is_reached and not (token in self._partners or token.is_draft)

    def _missing_from(self, first: Token) -> list[Token]:
        """The rest of a text that the candidate ends before, unless that is of no consequence."""
        rest = {first: None}
        for token in self._sides[0].tokens:
            rest |= {token: None} if token.before in rest and not token.is_draft else {}
        *_, last = missing = list(rest)
        is_ahead = first is last and not first.is_opening and first.before is not None
        # A batch goes on being fed padding in its finished rows, until all have finished.
        is_padding = len({token.value for token in missing[1:]}) <= 1 and not first.is_opening
        is_carried = any(
            token.row.run.call.id >= last.before.row.run.call.id
            and token.row.index != last.row.index
            for token in self._partners
            if last.before
        )
        return [] if is_ahead or (is_padding and is_carried) else missing

    def _links(self) -> Iterator[RowLink]:
        pairs = (
            (token, self._partners[token])
            for token in self._sides[0].tokens
            if token in self._partners
        )
        for (ref, cand, shift), run in groupby(
            pairs, lambda pair: (pair[0].row, pair[1].row, pair[1].place - pair[0].place)
        ):
            places = [token.place for token, _ in run]
            yield RowLink(ref, cand, range(places[0], places[-1] + 1), shift)


def _texts(sides: Sequence[Histories], contexts: Mapping[Row, int] | None) -> dict[Token, int]:
    """A number for each token, which it shares with those that end the same text."""
    numbers: dict[Hashable, int] = {}
    found: dict[Token, int] = {}
    for side in sides:
        openings = 0
        for token in side.tokens:
            openings += token.before is None
            start = openings if contexts is None else contexts.get(token.row)
            past = found[token.before] if token.before else ("start", start)
            key = past, None if contexts is None else token.value
            found[token] = numbers.setdefault(key, len(numbers))
    return found


def _mismatch(ref: Token, cand: Token, *, has_same_past: bool) -> TokenMismatch:
    assert ref.before and cand.before
    chosen, run = (ref.value, cand.value), ref.before.row.run
    a, b = ref.before.scores(), cand.before.scores()
    margin = noise = None
    if has_same_past and a is not None and b is not None and max(chosen) < len(a) == len(b):
        with np.errstate(invalid="ignore"):
            margin = float(abs(a[chosen[0]] - a[chosen[1]]))
            noise = float(np.abs(a - b)[list(chosen)].max())
    place = run.call.step, ref.depth, ref.row.index
    tokens = ref.view, cand.view
    return TokenMismatch(*place, *chosen, margin, noise, run.call.brief, tokens, run.output)

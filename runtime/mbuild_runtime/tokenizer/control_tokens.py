"""The control tokens of a vocabulary, such as <s> and [INST], which add no text."""

import itertools
import re
from collections.abc import Mapping
from functools import cached_property

Pieces = list[str | int]
"""A prompt as runs of text, and the ids of the control tokens between them."""


class ControlTokens:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = dict(ids)
        self.names = {token: name for name, token in ids.items()}

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches the name of any control token, as group 1."""
        return re.compile(f"({_any_of([name for name in self.ids if name]) or '(?!)'})")

    def split(self, text: str) -> Pieces:
        """Splits a text at the names of control tokens, and replaces each name with its id."""
        pieces = enumerate(self.pattern.split(text))
        return [self.ids[piece] if i % 2 else piece for i, piece in pieces if piece]


def _any_of(names: list[str]) -> str:
    """Returns a regex for the longest of `names` that matches.

    Names that start alike share a branch, or else each "<" in a text would try a thousand of them.
    """
    groups = itertools.groupby(sorted(filter(None, names)), key=lambda name: name[0])
    branches = [re.escape(first) + _any_of([name[1:] for name in group]) for first, group in groups]
    return f"(?:{'|'.join(branches)}){'?' if '' in names else ''}" if branches else ""

"""The control tokens of a vocabulary, such as <s> and [INST], which add no text."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property


class ControlTokens:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = dict(ids)
        self.names = {token: name for name, token in ids.items()}

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Matches the name of any control token, as group 1."""
        longest_first = sorted(filter(None, self.ids), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, encode_between: Callable[[str], list[int]]) -> list[int]:
        """Encodes each control token's name as that token, and the rest with `encode_between`."""
        tokens = []
        for i, piece in enumerate(self.pattern.split(text)):
            if piece:
                tokens += [self.ids[piece]] if i % 2 else encode_between(piece)
        return tokens

"""Token masks for `allowed_token_ids`, `bad_words`, `min_tokens` and `thinking_token_budget`."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mbuild_runtime.chat.output_parser import OutputFormat
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.arrays import Mask

Bitmask = NDArray[np.int32]


@dataclass
class _Suffix:
    """A node in a trie of the reply's last tokens, read backwards."""

    banned: set[int] = field(default_factory=set)
    """The tokens that would complete a bad word after this suffix."""
    longer: dict[int, "_Suffix"] = field(default_factory=dict)


class TokenBans:
    """The bans of one `SamplingParams`. Any number of replies may share them."""

    def __init__(
        self,
        params: SamplingParams,
        vocab_size: int,
        stop_tokens: Collection[int],
        bad_sequences: Iterable[Sequence[int]],
    ) -> None:
        self._params, self._words = params, -(-vocab_size // 32)
        self._suffixes = _Suffix()
        for *prefix, last in bad_sequences:
            node = self._suffixes
            for token in reversed(prefix):
                node = node.longer.setdefault(token, _Suffix())
            node.banned.add(last)
        self.vocabulary = _pack(np.arange(self._words * 32) < vocab_size)
        listed = (
            self.only(params.allowed_token_ids) if params.allowed_token_ids else self.vocabulary
        )
        self.allowed = listed & ~self.only(self._suffixes.banned)
        """The tokens that are not banned at every position."""
        self._not_stops = ~self.only(stop_tokens)

    def only(self, tokens: Collection[int]) -> Bitmask:
        """Returns the mask that allows just these tokens."""
        bits = np.zeros(self._words * 32, np.bool_)
        bits[list(tokens)] = True
        return _pack(bits)

    def masks(self, reply: list[int]) -> Iterator[Bitmask]:
        """Yields the masks for the token after `reply`, the most important first."""
        if self._params.allowed_token_ids or self._suffixes.banned:
            yield self.allowed
        node, banned = self._suffixes, set()
        for token in reversed(reply):
            if token not in node.longer:
                break
            node = node.longer[token]
            banned |= node.banned
        if banned:
            yield ~self.only(banned)
        if len(reply) < self._params.min_tokens:
            yield self._not_stops


class BanState:
    """Applies bans to one reply, and counts the tokens that it has spent on thinking."""

    def __init__(self, bans: TokenBans, budget: int | None, output: OutputFormat | None) -> None:
        self._bans, self._budget = bans, budget
        markers = output.tokens if output else None
        self._think = markers.think if markers else None
        self._end_think = markers.end_think if markers else None
        self._thinking = output is not None and output.thinking

    def add(self, token: int) -> None:
        if token in (self._think, self._end_think):
            self._thinking = token == self._think
        elif self._thinking and self._budget:
            self._budget -= 1

    def restrict(self, reply: list[int], grammar: Mask) -> Mask:
        """Narrows the grammar's mask by each ban in turn, but skips one that leaves no token."""
        masks = list(self._bans.masks(reply))
        if self._thinking and self._budget == 0 and self._end_think is not None:
            masks.insert(0, self._bans.only([self._end_think]))
        if not masks:
            return grammar
        result = self._bans.vocabulary if grammar is None else grammar
        for mask in masks:
            if (narrowed := result & mask).any():
                result = narrowed
        return result


def _pack(bits: NDArray[np.bool_]) -> Bitmask:
    return np.packbits(bits, bitorder="little").view(np.int32)

"""Prompt lookup: proposes the tokens that followed the last n tokens earlier in the sequence."""

import bisect
from collections.abc import Sequence

from mbuild_runtime.speculation.cost import Load
from mbuild_runtime.speculation.draft_state import DraftRequest, DraftState

_NGRAM_SIZES = (2, 3, 5, 8)
"""A draft token's confidence level is the index of the largest size that its match reaches."""
_MAX_DRAFT_TOKENS = 11  # with the token before them, they fill two of the CPU's GEMM tiles


class NgramProposer:
    """Keeps each sequence as a string of one character per token, so that `rfind` can search it."""

    priors: Sequence[float] = (0.2, 0.35, 0.55, 0.85)

    def add(self, request: DraftRequest) -> str:
        return _as_text(request.text_prompt)

    def extend(self, state: DraftState, tokens: Sequence[int]) -> None:
        state.proposer_state += _as_text(tokens)

    def remove(self, state: DraftState) -> None:
        pass

    def close(self) -> None:
        pass

    def propose(self, states: Sequence[DraftState], load: Load) -> None:
        least_chance = load.least_chance
        for state in states:
            matched, continuation = _look_up(state.proposer_state)
            for i, character in enumerate(continuation[: state.tokens_left]):
                state.append(ord(character), bisect.bisect(_NGRAM_SIZES, matched + i) - 1)
                if state.chance < least_chance:
                    break


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def _look_up(text: str) -> tuple[int, str]:
    """Returns the size of the longest final n-gram that occurs earlier, and what followed it."""
    matched, continuation = 0, ""
    for size in _NGRAM_SIZES:
        start = text.rfind(text[-size:], 0, -1) if len(text) > size else -1
        if start < 0:
            break
        matched, continuation = size, text[start + size : start + size + _MAX_DRAFT_TOKENS]
    # A continuation that reaches the end of the text is a cycle, so it is repeated.
    return matched, (continuation * _MAX_DRAFT_TOKENS)[:_MAX_DRAFT_TOKENS]

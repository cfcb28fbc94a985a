"""Tracks one request's position in its grammar."""

from dataclasses import dataclass
from typing import Any

from mbuild_runtime.errors import MbuildError


@dataclass(frozen=True)
class CompiledGrammar:
    """A compiled grammar. Any number of requests may start from it."""

    matcher: Any
    mask_words: int
    """The length of a token mask, in 32-bit words."""
    trigger: int | None = None
    """The grammar's first token. If it is set, the output is unconstrained until it is sampled."""


class GrammarMatcher:
    """One request's position in its grammar. `MaskFiller` computes masks from it."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._trigger, self._matcher = grammar.trigger, grammar.matcher.deep_copy()
        self._pending_tokens: list[int] = []
        self.mask_words = grammar.mask_words
        self.active = grammar.trigger is None
        self.error: MbuildError | None = None
        """Set if llguidance has failed, which ends this request alone."""

    def add(self, token: int) -> None:
        """Queues a sampled token. Parsing waits for `catch_up`, which overlaps the forward pass."""
        self.active |= token == self._trigger
        if self.active:
            self._pending_tokens.append(token)

    def catch_up(self) -> Any:
        """Parses the queued tokens, and returns llguidance's matcher."""
        self._matcher.consume_tokens(self._pending_tokens)
        self._pending_tokens.clear()
        return self._matcher

    def check(self) -> None:
        """Sets `error` if llguidance failed to parse a token or to compute a mask."""
        if self._matcher.is_error():
            cause = _error_summary(self._matcher)
            self.error = MbuildError(f"the grammar failed during the reply: {cause}")


def _error_summary(matcher: Any) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:300]

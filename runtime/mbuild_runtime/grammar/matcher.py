"""Compiles grammars for a tokenizer, and tracks one request's position in its grammar."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.grammar.sources import Grammars
from mbuild_runtime.tokenizer.interface import Tokenizer


@dataclass(frozen=True)
class CompiledGrammar:
    """A compiled grammar. Any number of requests may start from it."""

    matcher: Any
    mask_words: int
    """The length of a token mask, in 32-bit words."""
    trigger: int | None = None
    """The grammar's first token. If it is set, the output is unconstrained until it is sampled."""


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._end_tokens = list(end_tokens)
        self._lock = threading.Lock()
        self._trie: Any = None
        self._matcher = lru_cache(maxsize=64)(self._new_matcher)

    def compile(
        self, field: str, grammars: Grammars, trigger: int | None = None
    ) -> CompiledGrammar:
        """Compiles a grammar, or raises an InputError that names the request's `field`."""
        matcher = self._matcher(field, json.dumps({"grammars": grammars}))
        return CompiledGrammar(matcher, -(-self._vocabulary // 32), trigger)

    def _new_matcher(self, field: str, grammar: str) -> Any:
        from llguidance import LLMatcher

        if not self._end_tokens:
            raise InputError(f"{field} cannot be enforced: this model has no end token")
        matcher = LLMatcher(self.token_trie(), grammar, log_level=0)
        matcher.compute_bitmask()  # a grammar that matches nothing fails only here
        if matcher.is_error():
            raise InputError(f"{field} cannot be enforced: {_error_summary(matcher)}")
        return matcher

    def token_trie(self) -> Any:
        """Returns llguidance's tokenizer. It takes about a second to build, on the first call."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._trie is None and self._end_tokens:
                vocabulary = _Vocabulary(self._tokenizer, self._vocabulary, self._end_tokens)
                self._trie = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=self._end_tokens)
        return self._trie


class _Vocabulary:
    """Presents a Tokenizer as llguidance's TokenizerWrapper expects it.

    llguidance's own loaders would read the tokenizer's files again. This way, a mask is computed
    from exactly the bytes that the detokenizer gives each token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_tokens[0]
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = [
            token for token, text in enumerate(self.tokens) if not text or token in end_tokens
        ]
        for token in self.special_token_ids:
            self.tokens[token] = b"<%d>" % token

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_literal(text.decode())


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

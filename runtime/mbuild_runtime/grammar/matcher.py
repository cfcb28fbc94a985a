"""One request's masks, as its tokens arrive."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.grammar.sources import Grammars
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.utils.arrays import Mask


@dataclass(frozen=True)
class CompiledGrammar:
    """A compiled grammar. Any number of requests may start from it."""

    matcher: Any
    words: int
    trigger: int | None = None
    """Text is free until this token, which is the grammar's first."""


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._ends = tokenizer, vocabulary, list(end_tokens)
        self._lock, self._trie = threading.Lock(), None
        self._matcher = lru_cache(maxsize=64)(self._new_matcher)

    def compile(
        self, field: str, grammars: Grammars, trigger: int | None = None
    ) -> CompiledGrammar:
        matcher = self._matcher(field, json.dumps({"grammars": grammars}))
        return CompiledGrammar(matcher, -(-self._vocabulary // 32), trigger)

    def _new_matcher(self, field: str, grammar: str) -> Any:
        from llguidance import LLMatcher

        if not self._ends:
            raise InputError(f"{field} cannot be enforced: this model has no end token")
        matcher = LLMatcher(self.token_trie(), grammar, log_level=0)
        matcher.compute_bitmask()  # an empty language shows only here
        if matcher.is_error():
            raise InputError(f"{field} cannot be enforced: {_summary(matcher)}")
        return matcher

    def token_trie(self) -> Any:
        """Takes about a second to make, so it waits for the first grammar."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._trie is None and self._ends:
                data = [self._tokenizer.token_bytes(token) for token in range(self._vocabulary)]
                controls = {i for i, text in enumerate(data) if not text} | set(self._ends)
                source = _Vocabulary(
                    tokens=[b"<%d>" % i if i in controls else text for i, text in enumerate(data)],
                    special_token_ids=sorted(controls),
                    eos_token_id=self._ends[0],
                    bos_token_id=None,
                    encode=self._tokenizer.encode_literal,
                )
                self._trie = LLTokenizer(TokenizerWrapper(source), eos_token=self._ends)  # type: ignore[assignment]
        return self._trie


class _Vocabulary(SimpleNamespace):
    def __call__(self, text: bytes) -> Any:
        return self.encode(text.decode())


class GrammarMatcher:
    def __init__(self, rule: CompiledGrammar) -> None:
        self._rule, self._matcher = rule, rule.matcher.deep_copy()
        self._unseen: list[int] = []
        self.active = rule.trigger is None

    def add(self, token: int) -> None:
        """Cheap, since it runs between steps. The matcher hears of it in `mask`."""
        self.active |= token == self._rule.trigger
        if self.active:
            self._unseen.append(token)

    def mask(self) -> Mask:
        """Runs beside the forward pass. Raises MbuildError if the matcher has given up."""
        mask = np.empty(self._rule.words, np.int32)
        self._matcher.consume_tokens(self._unseen)
        self._unseen.clear()
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error():
            raise MbuildError(f"the grammar failed during the reply: {_summary(self._matcher)}")
        return mask


def _summary(matcher: Any) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:300]

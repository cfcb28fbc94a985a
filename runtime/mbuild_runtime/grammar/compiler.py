"""Compiles grammars for a tokenizer."""

import json
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from mbuild_runtime.errors import InputError, in_field
from mbuild_runtime.grammar.matcher import CompiledGrammar, _error_summary
from mbuild_runtime.grammar.sources import Grammars, answer_grammar, calls_grammar
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.protocol.tools import ToolUse
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.tokenizer.tool_call_format import ToolCallFormat


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._end_tokens = list(end_tokens)
        self._lock = threading.Lock()
        self._trie: Any = None
        self._matcher = lru_cache(maxsize=64)(self._new_matcher)

    def warm_up(self) -> None:
        self.token_trie()

    def for_answer(self, params: SamplingParams) -> CompiledGrammar:
        """Returns the grammar of a request that has structured output."""
        with in_field(params.structured_output_field):
            structured_output = answer_grammar(params)
            assert structured_output is not None
            return self.compile(*structured_output)

    @in_field("tools")
    def for_calls(
        self,
        use: ToolUse,
        names: Mapping[str, str],
        call_format: ToolCallFormat,
        params: SamplingParams,
    ) -> CompiledGrammar:
        """Under "auto", the reply may also be structured output, or else free text."""
        structured_output = answer_grammar(params) if use.mode == "auto" else None
        alternative = structured_output[1] if structured_output else None
        grammars = calls_grammar(use, names, call_format, alternative)
        free_text = use.mode == "auto" and not structured_output
        return self.compile("tools", grammars, call_format.calls if free_text else None)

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

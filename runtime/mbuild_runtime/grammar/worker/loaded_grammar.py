"""A worker's compiled grammar, and the llguidance matcher of each reply that follows it."""

import random
import re
from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mbuild_runtime.errors import InputError
from mbuild_runtime.grammar.messages import TOO_COMPLEX
from mbuild_runtime.grammar.request import GrammarRequest
from mbuild_runtime.grammar.worker.endless_rules import endless_rule
from mbuild_runtime.grammar.worker.lark import literal
from mbuild_runtime.grammar.worker.sources import GrammarSource

# llguidance's own limits would end a reply halfway. The worker's time and memory replace them.
_NO_LIMIT = 2**31
_LIMITS = LLParserLimits(
    max_items_in_row=_NO_LIMIT,
    initial_lexer_fuel=_NO_LIMIT,
    step_lexer_fuel=_NO_LIMIT,
    step_max_items=_NO_LIMIT,
    max_lexer_states=_NO_LIMIT,
    max_grammar_size=_NO_LIMIT,
    verbose_errors=False,
)
_MAX_RECOMPILES = 64
_TRIAL_REPLIES, _TRIAL_TOKENS = 4, 16


class LoadedGrammar:
    """Compiles a request's grammar, or raises an InputError."""

    def __init__(self, request: GrammarRequest, trie: LLTokenizer) -> None:
        self.request, self.trie = request, trie
        source = GrammarSource(request)
        self.warnings = source.warnings
        self.wide_keys = {f"{literal(key)}:".encode(): key for key in source.wide_keys}
        self.start = self._compile(source)
        if request.answer and request.answer.field == "grammar" and not self.start.is_error():
            if rule := endless_rule(source.own_grammar or ""):
                raise InputError(
                    f"grammar cannot be enforced: no text completes its rule {rule!r:.100}"
                )
            self._try_random_replies()
        self._check(self.start)

    def recompile(self, written_keys: Collection[str]) -> LLMatcher:
        return self._compile(GrammarSource(self.request, written_keys))

    def _compile(self, source: GrammarSource) -> LLMatcher:
        return LLMatcher(self.trie, source.text, log_level=0, limits=_LIMITS)

    def _check(self, matcher: LLMatcher) -> bytes:
        """Returns the next mask. A grammar that matches nothing fails only here."""
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            cause, field = error_summary(matcher), self.request.field
            if field != "grammar":  # the position is in Lark that the client has never seen
                cause = re.sub(r"^at \d+\(\d+\): ", "", cause)
            raise InputError(f"{field} cannot be enforced: {cause}")
        return mask

    def _try_random_replies(self) -> None:
        """Looks for other dead ends, such as a terminal that matches nothing."""
        generator = random.Random(0)
        for _ in range(_TRIAL_REPLIES):
            matcher = self.start.deep_copy()
            for _ in range(_TRIAL_TOKENS):
                mask = np.frombuffer(self._check(matcher), np.uint8)
                allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little"))
                if matcher.is_stopped():
                    break
                matcher.consume_token(int(generator.choice(allowed)))


class ReplyMatcher:
    """One reply's position in the grammar."""

    def __init__(self, grammar: LoadedGrammar) -> None:
        self._grammar, self.matcher = grammar, grammar.start.deep_copy()
        self._tokens: list[int] = []
        self._text = bytearray()
        self._written_keys: set[str] = set()

    def consume(self, tokens: list[int]) -> None:
        self.matcher.consume_tokens(tokens)
        if self._grammar.wide_keys and len(self._written_keys) < _MAX_RECOMPILES:
            self._forbid_repeated_keys(tokens)

    def _forbid_repeated_keys(self, tokens: list[int]) -> None:
        """Recompiles the grammar when the reply writes a key of `SchemaWriter.wide_keys`."""
        added = self._grammar.trie.decode_bytes(tokens)
        self._tokens += tokens
        self._text += added
        if b":" not in added:
            return
        keys = {
            key
            for spelling, key in self._grammar.wide_keys.items()
            if spelling in self._text[-len(spelling) - len(added) :]
        }
        if not keys <= self._written_keys:
            self._written_keys |= keys
            self.matcher = self._grammar.recompile(self._written_keys)
            self.matcher.consume_tokens(self._tokens)


def error_summary(matcher: LLMatcher) -> str:
    """Rewrites llguidance's error, which may end with a listing of the grammar or a backtrace."""
    error = matcher.get_error()
    if error.startswith("NoExtension"):
        return "it reaches a point from which no text can complete it"
    if "panic" in error:
        return TOO_COMPLEX
    return " ".join(re.split(r"\n +\d+ \| |<state>|<non-verbose|(?i:backtrace)", error)[0].split())[
        :300
    ]

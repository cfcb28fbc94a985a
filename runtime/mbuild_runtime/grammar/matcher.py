"""One request's position in its grammar, as the engine's process sees it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.grammar.pool import WorkerPool
from mbuild_runtime.grammar.request import GrammarRequest
from mbuild_runtime.tokenizer.call_tags import OPENING, CallTags, TagScanner
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.utils.arrays import Mask

_ids = itertools.count()


Trigger = Callable[[int], list[int]]
"""Takes each token of free text, and returns the grammar's first tokens once it starts."""


def token_trigger(first: int) -> Callable[[], Trigger]:
    """Returns a factory of triggers that start the grammar at one token."""
    return lambda: lambda token: [token] if token == first else []


def tag_trigger(tags: CallTags, tokenizer: Tokenizer) -> Callable[[], Trigger]:
    """Returns a factory of triggers that start the grammar at <tool_call>."""
    tokenizer.spell(OPENING)  # the first call is slow, so the engine's thread must not make it

    def new_trigger() -> Trigger:
        scanner = TagScanner(tags)

        def trigger(token: int) -> list[int]:
            _, start = scanner.add(token, tokenizer.token_bytes(token))
            # The tag's first token may also hold text, so the grammar gets the tag in new tokens.
            return tokenizer.spell(start.decode(errors="replace")) if start else []

        return trigger

    return new_trigger


@dataclass(frozen=True)
class CompiledGrammar:
    """A grammar that is known to compile. It holds no worker, so a long queue costs none."""

    pool: WorkerPool
    request: GrammarRequest
    new_trigger: Callable[[], Trigger] | None
    """If this is set, a reply is unconstrained until its trigger starts the grammar."""


class GrammarMatcher:
    """Collects a request's sampled tokens. `MaskFiller` turns them into its next mask."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.grammar, self.id = grammar, next(_ids)
        self._trigger = grammar.new_trigger() if grammar.new_trigger else None
        self.active = self._trigger is None
        self.new_tokens: list[int] = []
        """The tokens that the worker has not been sent yet."""
        self.mask: Mask = None
        """The next token's mask, once it has been computed."""
        self.error: MbuildError | None = None
        """Set if the grammar has failed, which ends this request alone."""

    @property
    def is_ready(self) -> bool:
        return self.mask is not None or self.error is not None

    def add(self, token: int) -> None:
        if self.active:
            self.new_tokens.append(token)
            self.mask = None
        elif self._trigger and (first_tokens := self._trigger(token)):
            self.active, self.new_tokens = True, first_tokens

"""One request's position in its grammar, as the engine's process sees it."""

import itertools
from dataclasses import dataclass

from mbuild_runtime.errors import MbuildError
from mbuild_runtime.grammar.pool import WorkerPool
from mbuild_runtime.grammar.request import GrammarRequest
from mbuild_runtime.utils.arrays import Mask

_ids = itertools.count()


@dataclass(frozen=True)
class CompiledGrammar:
    """A grammar that is known to compile. It holds no worker, so a long queue costs none."""

    pool: WorkerPool
    request: GrammarRequest
    trigger: int | None
    """The grammar's first token. If it is set, the output is unconstrained until it is sampled."""


class GrammarMatcher:
    """Collects a request's sampled tokens. `MaskFiller` turns them into its next mask."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self.grammar, self.id = grammar, next(_ids)
        self.active = grammar.trigger is None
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
        self.active |= token == self.grammar.trigger
        if self.active:
            self.new_tokens.append(token)
            self.mask = None

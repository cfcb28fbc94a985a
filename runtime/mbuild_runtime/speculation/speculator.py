"""Decides how far to guess, from how often each kind of guess has been right, and from the load."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mbuild_runtime.speculation.cost import StepCost

_MEMORY = 0.92
"""How much of a kind's record is left after another of its guesses."""
_PRIOR_GUESSES = 2


def accepts(guess: int, sampled: int) -> bool:
    """A guess is certain, so exact rejection sampling comes down to this.

    It is kept with the model's own probability for it, and otherwise the sample is already one from
    the residual. So a seed gives the same tokens with speculation as without.
    """
    return guess == sampled


class Record:
    def __init__(self, prior: float) -> None:
        self._prior, self._right, self._tried = prior, 0.0, 0.0

    @property
    def chance(self) -> float:
        return (self._right + _PRIOR_GUESSES * self._prior) / (self._tried + _PRIOR_GUESSES)

    def add(self, right: bool) -> None:
        self._right, self._tried = self._right * _MEMORY + right, self._tried * _MEMORY + 1


@dataclass
class Guesses:
    """One request's."""

    records: list[Record]
    """By kind of guess."""
    overall: Record = field(default_factory=lambda: Record(0.7))
    tokens: list[int] = field(default_factory=list)
    kinds: list[int] = field(default_factory=list)
    worthwhile: int = 0
    """How many of the tokens are worth a row of the step."""
    chance: float = 1.0
    """That all the tokens are right."""
    seen: int = 0
    """How many tokens the reply had when these were made."""

    def add(self, token: int, kind: int, row_cost: float) -> None:
        self.tokens.append(token)
        self.kinds.append(kind)
        self.chance *= self.records[kind].chance
        self.worthwhile += self.chance >= row_cost

    def settle(self, reply: Sequence[int]) -> Sequence[int]:
        """Scores the guesses, verified or not. Returns the tokens that have come since."""
        fresh = reply[self.seen :]
        for guess, kind, token in zip(self.tokens, self.kinds, fresh, strict=False):
            self.records[kind].add(guess == token)
            self.overall.add(guess == token)
            if guess != token:
                break
        self.tokens, self.kinds, self.worthwhile, self.chance, self.seen = (
            [],
            [],
            0,
            1.0,
            len(reply),
        )
        return fresh


class Proposer(Protocol):
    priors: Sequence[float]
    """The chance of each kind of guess, before any is known."""

    def add(self, request: int, prompt: Sequence[int]) -> None: ...

    def extend(self, request: int, tokens: Sequence[int]) -> None: ...

    def remove(self, request: int) -> None: ...

    def guess(self, requests: Mapping[int, Guesses], row_cost: float, context: int) -> None:
        """Adds to each request's guesses. `context` is the mean length of the batch's requests."""

    def close(self) -> None: ...


class Speculator:
    def __init__(
        self, proposer: Proposer, cost: StepCost, *, memory_bound_tokens: int, max_samples: int
    ) -> None:
        """At `memory_bound_tokens`, a step's arithmetic takes as long as reading its weights."""
        self._proposer, self._cost = proposer, cost
        self._memory_bound_tokens, self._max_samples = memory_bound_tokens, max_samples
        self._prompts: dict[int, int] = {}
        self._guesses: dict[int, Guesses] = {}

    def add(self, request: int, prompt_length: int, text_prompt: Sequence[int]) -> None:
        self._guesses[request] = Guesses([Record(prior) for prior in self._proposer.priors])
        self._prompts[request] = prompt_length
        self._proposer.add(request, text_prompt)

    def remove(self, request: int) -> None:
        if self._guesses.pop(request, None):
            del self._prompts[request]
            self._proposer.remove(request)

    def close(self) -> None:
        self._proposer.close()

    def drafts(self, replies: Mapping[int, Sequence[int]]) -> Iterable[tuple[int, list[int]]]:
        """`replies` has the tokens so far of every scheduled request."""
        batch = max(len(replies), 1)
        context = sum(self._prompts[i] + len(reply) for i, reply in replies.items()) // batch
        row_cost = self._cost.row_cost(batch, context, self._memory_bound_tokens)
        due = {i: self._guesses[i] for i in replies if len(replies[i]) > self._guesses[i].seen}
        for request, guesses in due.items():
            self._proposer.extend(request, guesses.settle(replies[request]))
        room = self._max_samples - len(replies)
        if room > 0:
            self._proposer.guess(due, row_cost, context)
        for request in replies:
            guesses = self._guesses[request]
            draft = guesses.tokens[: max(min(guesses.worthwhile, room), 0)]
            room -= len(draft)
            yield request, draft

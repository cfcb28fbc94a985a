"""One request's draft tokens, and the acceptance rates that decide how many are verified."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_DECAY = 0.92
"""The weight that earlier outcomes keep each time that a new one is recorded."""
_PRIOR_WEIGHT = 2
"""The prior counts as much as this many outcomes."""


class AcceptanceRate:
    """A moving estimate of the probability that a draft token is accepted."""

    def __init__(self, prior: float) -> None:
        self._prior, self._accepted, self._proposed = prior, 0.0, 0.0

    @property
    def value(self) -> float:
        return (self._accepted + _PRIOR_WEIGHT * self._prior) / (self._proposed + _PRIOR_WEIGHT)

    def record(self, accepted: bool) -> None:
        self._accepted = self._accepted * _DECAY + accepted
        self._proposed = self._proposed * _DECAY + 1


@dataclass
class DraftState:
    """The speculation state of one request."""

    request_id: int
    prompt_length: int
    output: Sequence[int]
    """The request's own list of output tokens, which grows as it runs."""
    proposer_state: Any
    """Whatever `Proposer.add` returned for this request."""
    rates: list[AcceptanceRate]
    """The acceptance rate at each of the proposer's confidence levels."""
    overall_rate: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(0.7))

    tokens: list[int] = field(default_factory=list)
    levels: list[int] = field(default_factory=list)
    """The confidence level of each draft token."""
    num_worthwhile: int = 0
    """How many of the draft tokens are likely enough to be worth verifying."""
    probability: float = 1.0
    """The estimated probability that all the draft tokens are accepted."""
    drafted_at: int = 0
    """The length of the output when the draft tokens were proposed."""

    def append(self, token: int, level: int, token_cost: float) -> None:
        self.tokens.append(token)
        self.levels.append(level)
        self.probability *= self.rates[level].value
        if self.probability >= token_cost:
            self.num_worthwhile += 1

    def score_and_reset(self) -> Sequence[int]:
        """Updates the rates, clears the draft tokens, and returns the output that followed them.

        A draft token is scored against the output even if no step verified it.
        """
        new_tokens = self.output[self.drafted_at :]
        for drafted, level, token in zip(self.tokens, self.levels, new_tokens, strict=False):
            self.rates[level].record(drafted == token)
            self.overall_rate.record(drafted == token)
            if drafted != token:
                break
        self.tokens, self.levels = [], []
        self.num_worthwhile, self.probability = 0, 1.0
        self.drafted_at = len(self.output)
        return new_tokens

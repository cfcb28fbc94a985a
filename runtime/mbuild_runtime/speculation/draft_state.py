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

    def __init__(self, prior: float, shared: "AcceptanceRate | None" = None) -> None:
        self._prior, self._shared = prior, shared
        self._accepted = self._proposed = 0.0

    @property
    def value(self) -> float:
        # The prior falls where other requests do badly, so that each does not pay to learn that
        # again. It never rises, since a request's own successes soon outweigh it.
        prior = min(self._prior, self._shared.value) if self._shared else self._prior
        return (self._accepted + _PRIOR_WEIGHT * prior) / (self._proposed + _PRIOR_WEIGHT)

    def record(self, accepted: bool) -> None:
        self._accepted = self._accepted * _DECAY + accepted
        self._proposed = self._proposed * _DECAY + 1
        if self._shared:
            self._shared.record(accepted)


class SharedAcceptanceRate(AcceptanceRate):
    """The acceptance rate over many requests. It lasts as long as the engine."""

    def for_request(self) -> AcceptanceRate:
        """Returns a new request's rate, whose outcomes count towards this one as well."""
        return AcceptanceRate(self._prior, self)


@dataclass(frozen=True, kw_only=True)
class DraftRequest:
    """What speculation needs to know of a request."""

    id: int
    text_prompt: Sequence[int]
    prompt_length: int
    """The length of the prompt with its images."""
    output: Sequence[int]
    """The request's own list of output tokens, which grows as it runs."""
    max_tokens: int
    temperature: float = 0
    cached_tokens: int = 0
    salt: Sequence[int] | None = None


@dataclass
class DraftState:
    """The speculation state of one request."""

    request: DraftRequest
    proposer_state: Any
    """Whatever `Proposer.add` returned for this request."""
    overall_rate: AcceptanceRate
    rates: list[AcceptanceRate]
    """The acceptance rate at each of the proposer's confidence levels."""

    tokens: list[int] = field(default_factory=list)
    levels: list[int] = field(default_factory=list)
    """The confidence level of each draft token."""
    chances: list[float] = field(default_factory=list)
    """The estimated probability that each draft token is accepted, with all those before it."""
    drafted_at: int = 0
    """The length of the output when the draft tokens were proposed."""

    @property
    def chance(self) -> float:
        """The estimated probability that all the draft tokens are accepted."""
        return self.chances[-1] if self.chances else 1.0

    @property
    def tokens_left(self) -> int:
        """How many more draft tokens the request could use. Its last token is never one."""
        return self.request.max_tokens - self.drafted_at - len(self.tokens) - 1

    def append(self, token: int, level: int) -> None:
        self.tokens.append(token)
        self.levels.append(level)
        self.chances.append(self.chance * self.rates[level].value)

    def score_and_reset(self) -> Sequence[int]:
        """Updates the rates, clears the draft tokens, and returns the output that followed them.

        A draft token is scored against the output even if no step verified it.
        """
        new_tokens = self.request.output[self.drafted_at :]
        for drafted, level, token in zip(self.tokens, self.levels, new_tokens, strict=False):
            self.rates[level].record(drafted == token)
            self.overall_rate.record(drafted == token)
            if drafted != token:
                break
        self.tokens, self.levels, self.chances = [], [], []
        self.drafted_at = len(self.request.output)
        return new_tokens

"""Decides how many draft tokens each request verifies, from its acceptance rates and the load."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from mbuild_runtime.speculation.cost import Load, StepCost, fastest_count
from mbuild_runtime.speculation.draft_state import DraftRequest, DraftState, SharedAcceptanceRate

_OVERALL_PRIOR = 0.7
_MAX_TEMPERATURE = 8
_MAX_GROWTH = 16
"""Draft tokens never make a step more than this many times as large."""
_LEAST_CHANCE = 0.05
"""A less likely token is never verified, since noise in the timings can make it look free."""


class Proposer(Protocol):
    """A source of draft tokens, which gives each token one of its own confidence levels."""

    priors: Sequence[float]
    """The acceptance rate that is assumed at first for each confidence level."""

    def add(self, request: DraftRequest) -> Any:
        """Starts a request, and returns the value for its `DraftState.proposer_state`."""

    def extend(self, state: DraftState, tokens: Sequence[int]) -> None:
        """Takes the tokens that the target model has produced since the last call."""

    def remove(self, state: DraftState) -> None: ...

    def propose(self, states: Sequence[DraftState], load: Load) -> None:
        """Appends draft tokens to each state."""

    def close(self) -> None: ...


class Speculator:
    """Asks the proposer for draft tokens, and keeps those that are worth verifying.

    `max_samples` is the maximum number of rows of logits in a step.
    """

    def __init__(self, proposer: Proposer, cost: StepCost, max_samples: int) -> None:
        self._proposer, self._cost, self._max_samples = proposer, cost, max_samples
        self._shared_rates: dict[float, list[SharedAcceptanceRate]] = {}
        """The overall rate and each level's, over the recent requests at a temperature."""

    def add(self, request: DraftRequest) -> DraftState:
        """Starts a request. The caller keeps the state."""
        temperature = round(2 * min(request.temperature, _MAX_TEMPERATURE)) / 2
        if temperature not in self._shared_rates:
            # Above 1, a sample is ever less likely to be the token that a proposer expects.
            self._shared_rates[temperature] = [
                SharedAcceptanceRate(prior / max(temperature, 1))
                for prior in (_OVERALL_PRIOR, *self._proposer.priors)
            ]
        overall_rate, *rates = (rate.for_request() for rate in self._shared_rates[temperature])
        return DraftState(request, self._proposer.add(request), overall_rate, rates)

    def remove(self, state: DraftState) -> None:
        self._proposer.remove(state)

    def close(self) -> None:
        self._proposer.close()

    def propose(self, states: Sequence[DraftState]) -> dict[int, list[int]]:
        """Returns the draft tokens to verify, by request id. It takes every running request."""
        if not 0 < len(states) < self._max_samples:
            return {state.request.id: [] for state in states if state.tokens}
        load = self._load(states)
        advanced = [state for state in states if len(state.request.output) > state.drafted_at]
        for state in advanced:
            self._proposer.extend(state, state.score_and_reset())
        self._proposer.propose(advanced, load)

        drafting = [state for state in states if state.tokens]
        if not drafting:
            return {}
        # A request's chances never rise, so the likeliest tokens are a prefix of each draft.
        likeliest = sorted(
            ((chance, state.request.id) for state in drafting for chance in state.chances),
            key=lambda token: -token[0],
        )
        chances = [chance for chance, _ in likeliest if chance >= _LEAST_CHANCE]
        total = fastest_count(load.batch, chances, load.seconds)
        counts = Counter(request_id for _, request_id in likeliest[:total])
        return {state.request.id: state.tokens[: counts[state.request.id]] for state in drafting}

    def _load(self, states: Sequence[DraftState]) -> Load:
        batch = len(states)
        context = sum(s.request.prompt_length + len(s.request.output) for s in states) // batch
        sizes = np.arange(batch, min(self._max_samples, batch * _MAX_GROWTH) + 1)
        return Load(batch, context, self._cost.seconds(sizes, batch, context))

"""Decides how many draft tokens each request verifies, from its acceptance rates and the load."""

from collections.abc import Sequence
from typing import Any, Protocol

from mbuild_runtime.speculation.cost import StepCost
from mbuild_runtime.speculation.draft_state import AcceptanceRate, DraftState


class Proposer(Protocol):
    """A source of draft tokens, which gives each token one of its own confidence levels."""

    priors: Sequence[float]
    """The acceptance rate that is assumed for each confidence level at the start of a request."""

    def add(self, request_id: int, prompt: Sequence[int], salt: Sequence[int] | None) -> Any:
        """Starts a request, and returns the value for its `DraftState.proposer_state`."""

    def extend(self, state: DraftState, tokens: Sequence[int]) -> None:
        """Takes the tokens that the target model has produced since the last call."""

    def remove(self, state: DraftState) -> None: ...

    def propose(self, states: Sequence[DraftState], token_cost: float, context: int) -> None:
        """Appends draft tokens to each state. `context` is the batch's mean sequence length."""

    def close(self) -> None: ...


class Speculator:
    """Asks the proposer for draft tokens, and keeps those that are worth verifying.

    `memory_bound_tokens` is the step size at which arithmetic takes as long as reading the weights.
    `max_samples` is the maximum number of rows of logits in a step.
    """

    def __init__(
        self, proposer: Proposer, cost: StepCost, *, memory_bound_tokens: int, max_samples: int
    ) -> None:
        self._proposer, self._cost = proposer, cost
        self._memory_bound_tokens, self._max_samples = memory_bound_tokens, max_samples

    def add(
        self,
        request_id: int,
        prompt_length: int,
        text_prompt: Sequence[int],
        output: Sequence[int],
        salt: Sequence[int] | None = None,
    ) -> DraftState:
        """Starts a request. The caller keeps the state, and appends each new token to `output`."""
        rates = [AcceptanceRate(prior) for prior in self._proposer.priors]
        proposer_state = self._proposer.add(request_id, text_prompt, salt)
        return DraftState(request_id, prompt_length, output, proposer_state, rates)

    def remove(self, state: DraftState) -> None:
        self._proposer.remove(state)

    def close(self) -> None:
        self._proposer.close()

    def propose(self, states: Sequence[DraftState]) -> dict[int, list[int]]:
        """Returns the draft tokens to verify, by request id. It takes every running request."""
        batch_size = max(len(states), 1)
        context = sum(state.prompt_length + len(state.output) for state in states) // batch_size
        token_cost = self._cost.draft_token_cost(batch_size, context, self._memory_bound_tokens)

        advanced = [state for state in states if len(state.output) > state.drafted_at]
        for state in advanced:
            self._proposer.extend(state, state.score_and_reset())
        budget = max(self._max_samples - len(states), 0)
        if budget:
            self._proposer.propose(advanced, token_cost, context)

        drafts = {}
        for state in states:
            count = min(state.num_worthwhile, budget)
            drafts[state.request_id] = state.tokens[:count]
            budget -= count
        return drafts

"""Proposes tokens with a draft model, which has its own scheduler and KV cache.

It never blocks the target model: a request that does not fit its cache gets no draft tokens.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mbuild_runtime import _core
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.speculation.draft_state import DraftState

_CONFIDENCES = (0.2, 0.4, 0.7, 0.9)
"""A token's confidence level is how many of these its draft probability reaches."""
_MAX_DRAFT_TOKENS = 8
_PROBE_INTERVAL = 32
"""A request that has stopped drafting tries again after this many tokens."""
_MAX_PROBE_COST = 0.8
"""No request tries again while drafting and verifying a token costs more than this."""
_GREEDY = SamplingParams(temperature=0, logprobs=0)


@dataclass
class _Progress:
    """The proposer's state for one request. It is None for a request that does not fit."""

    context_left: int
    tokens_since_draft: int = 0


class DraftModelProposer:
    """Runs the draft model greedily, for as long as its steps are expected to save time.

    `cost(batch_size, context)` is the time of its step, as a fraction of the target model's.
    """

    priors: Sequence[float] = (0.35, 0.5, 0.7, 0.85, 0.95)

    def __init__(
        self,
        executor: Executor,
        spec: DecoderSpec,
        limits: Limits,
        cost: Callable[[int, int], float],
    ) -> None:
        geometry = KvGeometry(spec)
        self._executor, self._cost = executor, cost
        self._context = geometry.tokens_that_fit(executor.pages, limits.context)
        self._scheduler = _core.Scheduler(
            executor.pages, geometry.windows, executor.max_batch_tokens, limits.sequences, True
        )
        self._sampler = executor.sampler([], _GREEDY)

    def add(
        self, request_id: int, prompt: Sequence[int], salt: Sequence[int] | None = None
    ) -> _Progress | None:
        context_left = self._context - len(prompt)
        if context_left <= 1:
            return None
        self._scheduler.add(request_id, prompt, self._context + 1, salt=salt)
        self._scheduler.confirm(request_id, [])
        return _Progress(context_left)

    def extend(self, state: DraftState, tokens: Sequence[int]) -> None:
        progress: _Progress | None = state.proposer_state
        if progress is None:
            return
        progress.context_left -= len(tokens)
        progress.tokens_since_draft += len(tokens)
        if progress.context_left > 0:
            self._scheduler.confirm(state.request_id, tokens)
        else:
            self.remove(state)

    def remove(self, state: DraftState) -> None:
        state.proposer_state = None
        self._scheduler.remove(state.request_id)

    def close(self) -> None:
        del self._sampler
        self._executor.close()

    def propose(self, states: Sequence[DraftState], token_cost: float, context: int) -> None:
        drafting = [state for state in states if state.proposer_state]
        step_cost = self._cost(len(states), context)
        # A long prompt's prefill takes several steps, and so may be spread over several calls.
        for _ in range(_MAX_DRAFT_TOKENS):
            drafting = _worth_drafting(drafting, token_cost, step_cost, batch_size=len(states))
            if not drafting:
                return
            for state in drafting:
                self._scheduler.draft_next(state.request_id)
            step = self._scheduler.plan()
            if not step.requests:
                return
            sampled = self._run(step)
            for state in drafting:
                if state.request_id in sampled:
                    token, logprob = sampled[state.request_id]
                    state.append(token, bisect.bisect(_CONFIDENCES, math.exp(logprob)), token_cost)
                    state.proposer_state.tokens_since_draft = 0

    def _run(self, step: _core.Step) -> dict[int, tuple[int, float]]:
        """Runs and commits a step. Returns each sampled request's token and log-probability."""
        rows = step.sample_spans()
        self._executor.forward(step)
        self._executor.sample([self._sampler] * len(rows), [None] * len(rows))
        # Logits that are not finite propose token 0. It is rejected, so drafting soon stops.
        sampled = {
            request: sample.logprobs[-1] if sample.token != _core.NO_TOKEN else (0, -math.inf)
            for request, sample in zip(rows, self._executor.collect(), strict=True)
        }
        self._scheduler.commit([[sampled[i][0]] if i in sampled else [] for i in step.requests])
        return sampled


def _worth_drafting(
    states: Sequence[DraftState], token_cost: float, step_cost: float, batch_size: int
) -> list[DraftState]:
    """Returns the requests that should draft another token.

    The whole batch waits for a step of the draft model, however few requests gain from it.
    """
    gains = [
        (state, state.probability * state.overall_rate.value - token_cost)
        for state in states
        if len(state.tokens) < state.proposer_state.context_left
    ]
    saves_time = sum(gain for _, gain in gains if gain > 0) >= step_cost * batch_size
    may_probe = token_cost + step_cost < _MAX_PROBE_COST
    return [
        state
        for state, gain in gains
        if (saves_time and gain > 0)
        or (may_probe and state.proposer_state.tokens_since_draft >= _PROBE_INTERVAL)
    ]

"""Proposes tokens with a draft model, which has its own scheduler and KV cache.

It never blocks the target model: a request that does not fit its cache gets no draft tokens.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mbuild_runtime import _core
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.speculation.cost import Load, StepCost, fastest_count
from mbuild_runtime.speculation.draft_state import DraftRequest, DraftState

_CONFIDENCES = (0.2, 0.4, 0.7, 0.9)
"""A token's confidence level is how many of these its draft probability reaches."""
_MAX_DRAFT_TOKENS = 8
_PROBE_SHARE = 0.01
"""The share of the time that goes to probes, in which requests that have stopped try again."""
_GOOD_RATE = 0.8
"""A request probes only if drafting would save time at this acceptance rate."""
_GREEDY = SamplingParams(temperature=0, logprobs=0)


@dataclass
class _Progress:
    """The proposer's state for one request. It is None for a request that does not fit."""

    context_left: int
    backlog: int
    """About how many tokens the draft model must read before it can draft for the request."""


class DraftModelProposer:
    """Runs the draft model greedily, for as long as its steps are expected to save time."""

    priors: Sequence[float] = (0.35, 0.5, 0.7, 0.85, 0.95)

    def __init__(
        self, executor: Executor, spec: DecoderSpec, limits: Limits, cost: StepCost
    ) -> None:
        geometry = KvGeometry(spec)
        self.spec, self._executor, self._cost = spec, executor, cost
        self._context = geometry.tokens_that_fit(executor.pages, limits.context)
        self._scheduler = _core.Scheduler(
            executor.pages, geometry.windows, executor.max_batch_tokens, limits.sequences, True
        )
        self._sampler = executor.sampler([], _GREEDY)
        self._probe_seconds = 0.0
        """The time that has been saved up for probes."""

    def add(self, request: DraftRequest) -> _Progress | None:
        prompt = request.text_prompt
        context_left = self._context - len(prompt)
        if context_left <= 1:
            return None
        self._scheduler.add(request.id, prompt, self._context + 1, salt=request.salt)
        self._scheduler.confirm(request.id, [])
        # A prefix that the target model had cached is likely to be in this cache too.
        return _Progress(context_left, backlog=max(len(prompt) - request.cached_tokens, 0))

    def extend(self, state: DraftState, tokens: Sequence[int]) -> None:
        progress: _Progress | None = state.proposer_state
        if progress is None:
            return
        progress.context_left -= len(tokens)
        progress.backlog += len(tokens)
        if progress.context_left > 0:
            self._scheduler.confirm(state.request.id, tokens)
        else:
            self.remove(state)

    def remove(self, state: DraftState) -> None:
        state.proposer_state = None
        self._scheduler.remove(state.request.id)

    def close(self) -> None:
        del self._sampler
        self._executor.close()

    def propose(self, states: Sequence[DraftState], load: Load) -> None:
        drafting, spent = states, 0.0
        # A long prompt's prefill takes several steps, and so may be spread over several calls.
        for _ in range(_MAX_DRAFT_TOKENS):
            chances = [chance for state in states for chance in state.chances]
            drafting = self._worth_drafting(
                drafting,
                lambda state: state.chance * state.overall_rate.value,
                load,
                chances,
                spent,
            )
            if not drafting or not (seconds := self._draft(drafting, load)):
                break
            spent += seconds
        self._probe(states, load)

    def _worth_drafting(
        self,
        states: Sequence[DraftState],
        next_chance: Callable[[DraftState], float],
        load: Load,
        drafted: Sequence[float] = (),
        spent: float = 0,
    ) -> list[DraftState]:
        """Returns the requests whose next draft token would make the batch faster.

        The whole batch waits for a step of the draft model, however few requests gain from it.
        `drafted` has the chances of the batch's draft tokens so far, which took `spent` seconds.
        """
        states = [state for state in states if _has_room(state)]
        if not states or len(drafted) >= load.room:
            return []
        backlog_cost = self._cost.token_seconds / load.token_seconds

        def gain(state: DraftState) -> float:
            # The backlog is read once, so its cost is spread over the rest of the reply.
            backlog: int = state.proposer_state.backlog
            return next_chance(state) - backlog * backlog_cost / state.tokens_left

        states.sort(key=gain, reverse=True)
        seconds = load.seconds[len(drafted) :][: len(states) + 1] + spent
        seconds[1:] += self._cost.seconds(np.arange(1, len(seconds)), len(states), load.context)
        return states[: fastest_count(load.batch + sum(drafted), [*map(gain, states)], seconds)]

    def _probe(self, states: Sequence[DraftState], load: Load) -> None:
        """Drafts a token for the requests that have stopped, once its time has been saved up."""
        step_seconds = float(load.seconds[0])
        saved, limit = self._probe_seconds + _PROBE_SHARE * step_seconds, step_seconds
        if any(not state.tokens for state in states):
            hopeful = self._worth_drafting(states, lambda _: _GOOD_RATE, load)
            if not (stopped := [state for state in hopeful if not state.tokens]):
                return
            backlog = sum(max(state.proposer_state.backlog, 1) for state in stopped)
            needed = self._seconds(backlog, len(stopped), load)
            limit = max(limit, needed)
            if saved >= needed:
                saved -= self._draft(stopped, load)
        self._probe_seconds = min(saved, limit)

    def _draft(self, states: Sequence[DraftState], load: Load) -> float:
        """Runs a step towards each request's next draft token. Returns its estimated time."""
        for state in states:
            self._scheduler.draft_next(state.request.id)
        step = self._scheduler.plan()
        if not step.requests:
            return 0
        sampled = self._run(step)
        spans = dict(zip(step.requests, pairwise(step.sequence_offsets), strict=True))
        for state in states:
            progress: _Progress = state.proposer_state
            if state.request.id in sampled:
                token, logprob = sampled[state.request.id]
                state.append(token, bisect.bisect(_CONFIDENCES, math.exp(logprob)))
                progress.backlog = 0
            elif state.request.id in spans:
                start, end = spans[state.request.id]
                progress.backlog = max(progress.backlog - (end - start), 0)
        return self._seconds(step.sequence_offsets[-1], len(spans), load)

    def _seconds(self, tokens: int, batch: int, load: Load) -> float:
        return float(self._cost.seconds(np.array(tokens), batch, load.context))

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


def _has_room(state: DraftState) -> bool:
    progress: _Progress | None = state.proposer_state
    return bool(progress and state.tokens_left > 0 and len(state.tokens) < progress.context_left)

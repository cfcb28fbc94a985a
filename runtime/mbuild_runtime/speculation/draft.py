"""Guesses with a small model, which has a scheduler and a page pool of its own.

It never holds the large one up: a request that it cannot fit just gets no guesses.
"""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mbuild_runtime import _core
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.speculation.speculator import Guesses

_CONFIDENCES = (0.2, 0.4, 0.7, 0.9)
"""A guess's kind is how many of these the draft's own probability for it reaches."""
_MAX_TOKENS = 8
_PROBE_EVERY = 32
"""Where the draft is not worth running, it is tried again after this many tokens."""
_GREEDY = SamplingParams(temperature=0, logprobs=0)


@dataclass
class _Sequence:
    room: int
    """How many more tokens the draft's context holds."""
    untried: int = 0


class DraftModelProposer:
    priors: Sequence[float] = (0.35, 0.5, 0.7, 0.85, 0.95)

    def __init__(
        self,
        executor: Executor,
        spec: DecoderSpec,
        limits: Limits,
        cost: Callable[[int, int], float],
    ) -> None:
        """Given a batch and a context, `cost` is that of one step, in steps of the large model."""
        geometry = KvGeometry(spec)
        self._executor, self._cost = executor, cost
        self._context = geometry.tokens_that_fit(executor.pages, limits.context)
        self._scheduler = _core.Scheduler(
            executor.pages, geometry.windows, executor.max_batch_tokens, limits.sequences, True
        )
        self._sampler = executor.sampler([], _GREEDY)
        self._sequences: dict[int, _Sequence] = {}

    def add(self, request: int, prompt: Sequence[int]) -> None:
        if (room := self._context - len(prompt)) > 1:
            self._sequences[request] = _Sequence(room)
            self._scheduler.add(request, prompt, self._context + 1)
            self._scheduler.confirm(request, [])

    def extend(self, request: int, tokens: Sequence[int]) -> None:
        if sequence := self._sequences.get(request):
            sequence.room -= len(tokens)
            sequence.untried += len(tokens)
            if sequence.room > 0:
                self._scheduler.confirm(request, tokens)
            else:
                self.remove(request)

    def remove(self, request: int) -> None:
        self._sequences.pop(request, None)
        self._scheduler.remove(request)

    def close(self) -> None:
        del self._sampler
        self._executor.close()

    def guess(self, requests: Mapping[int, Guesses], row_cost: float, context: int) -> None:
        going = {i: requests[i] for i in requests.keys() & self._sequences}
        step_cost = self._cost(len(requests), context)
        # A long prompt takes several steps, and so is spread over several rounds.
        for _ in range(_MAX_TOKENS):
            going = self._going_on(going, row_cost, step_cost, batch=len(requests))
            for request in going:
                self._scheduler.guess_next(request)
            if not going or not (step := self._scheduler.plan()).requests:
                return
            for request, (token, logprob) in self._run(step).items():
                if request in going:
                    kind = bisect.bisect(_CONFIDENCES, math.exp(logprob))
                    going[request].add(token, kind, row_cost)
                    self._sequences[request].untried = 0

    def _going_on(
        self, requests: dict[int, Guesses], row_cost: float, step_cost: float, batch: int
    ) -> dict[int, Guesses]:
        """The whole batch waits for a step of the draft, however few requests gain from it."""
        gains = {
            i: guesses.chance * guesses.overall.chance - row_cost
            for i, guesses in requests.items()
            if len(guesses.tokens) < self._sequences[i].room
        }
        pays = sum(gain for gain in gains.values() if gain > 0) >= step_cost * batch
        could_pay = row_cost + step_cost < 0.8
        return {
            i: requests[i]
            for i, gain in gains.items()
            if (pays and gain > 0) or (could_pay and self._sequences[i].untried >= _PROBE_EVERY)
        }

    def _run(self, step: _core.Step) -> dict[int, tuple[int, float]]:
        rows = step.sample_spans()
        self._executor.forward(step)
        self._executor.sample([self._sampler] * len(rows), [None] * len(rows))
        # A draft whose logits are not finite guesses token 0, and is soon left alone.
        guessed = {
            request: sample.logprobs[-1] if sample.token != _core.NO_TOKEN else (0, -math.inf)
            for request, sample in zip(rows, self._executor.collect(), strict=True)
        }
        self._scheduler.commit([[guessed[i][0]] if i in guessed else [] for i in step.requests])
        return guessed

"""The state of one request in the step loop, and the events that it sends to its listener."""

import time
from collections.abc import Callable
from typing import Any

from mbuild_runtime import _core
from mbuild_runtime.chat.detokenizer import Detokenizer
from mbuild_runtime.chat.output_parser import OutputFormat, OutputParser
from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.prompt_scores import PromptScores
from mbuild_runtime.engine.token_bans import BanState
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.interface import Sample
from mbuild_runtime.grammar.matcher import GrammarMatcher
from mbuild_runtime.protocol.logprob_table import LogprobTable
from mbuild_runtime.protocol.results import Delta, FinishReason, Result
from mbuild_runtime.speculation.draft_state import DraftState
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.utils.arrays import Mask

Event = Delta | MbuildError
Listener = Callable[[Event], None]
"""A listener runs on the engine's thread, so it must not block."""


class RequestState:
    """Holds one request's tokens, sampler, grammar matcher and draft, and decides when it ends."""

    def __init__(self, job: Job, tokenizer: Tokenizer | None, listener: Listener) -> None:
        self.job = job
        self.listener = listener
        self.id = -1
        """The id that `StepLoop.submit` assigns."""
        self.ended = False
        self.tokens: list[int] = []
        """The output tokens so far."""
        self.sampler: Any = None
        """The executor's sampling state, from the time that the request is scheduled."""
        self.scores: PromptScores | None = None
        """Set at the same time, if the request wants its prompt's log-probabilities."""
        self._submitted, self._queue_seconds = time.monotonic(), 0.0
        self.matcher = GrammarMatcher(job.grammar) if job.grammar else None
        self.draft_state: DraftState | None = None
        self.draft_tokens: list[int] = []
        """The draft tokens in the current step that are still to be verified."""
        self.cached_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self._tokenizer = tokenizer
        params, output_format = job.params, job.output_format
        self._detokenizer = Detokenizer(params.stop, params.include_stop_str_in_output)
        self._parser = OutputParser(self._detokenizer, output_format)
        self._bans = job.bans and BanState(job.bans, params.thinking_token_budget, output_format)
        self._logprobs: LogprobTable | list[dict[int, float]] | None = None
        if params.logprobs is not None:
            self._logprobs = LogprobTable() if job.compact_logprobs else []

    def leave_queue(self) -> None:
        """Records that the request's first step has been planned."""
        self._queue_seconds = time.monotonic() - self._submitted

    def active_matcher(self) -> GrammarMatcher | None:
        """Returns the grammar matcher if it constrains the next token."""
        return self.matcher if self.matcher and self.matcher.active and not self.ended else None

    def restrict(self, mask: Mask) -> Mask:
        """Returns the next token's mask, given its grammar's, which this does not change."""
        return self._bans.restrict(self.tokens, mask) if self._bans else mask

    def start_verifying(self, count: int) -> None:
        """Records that the planned step holds the first `count` of the proposed tokens."""
        assert self.draft_state is not None
        self.draft_tokens = self.draft_state.tokens[:count]
        self.drafted_tokens += count

    def verify(self, sampled: int) -> bool:
        """Accepts the next draft token if it is the sampled one, or else drops the whole draft.

        This is exact rejection sampling, because a proposer gives its token a probability of 1.
        The token is accepted with the target model's probability for it, and any other sample
        already follows the residual distribution. So speculation never changes a seed's tokens.
        """
        if self.draft_tokens.pop(0) != sampled:
            self.draft_tokens.clear()
            return False
        self.accepted_tokens += 1
        return True

    def advance(self, sample: Sample) -> Event:
        """Appends a sampled token to the output, and returns the event for the listener."""
        token = sample.token
        if self.matcher and self.matcher.error:
            return self.matcher.error
        if self.scores and not self.scores.is_finite:
            return MbuildError("the prompt cannot be scored: its logits are not finite")
        if token == _core.NO_TOKEN:
            return MbuildError("no token can be sampled: no allowed token has a finite logit")
        self.tokens.append(token)
        if self.matcher:
            self.matcher.add(token)
        if self._bans:
            self._bans.add(token)
        logprobs = None
        if self._logprobs is not None:
            logprobs = [dict(sample.logprobs)]
            self._logprobs.append(logprobs[0])

        stop_token = token in self.job.stop_tokens
        at_max_tokens = len(self.tokens) == self.job.max_tokens
        params = self.job.params
        keeps_stop = params.include_stop_str_in_output and token != self.job.silent_stop_token
        data = self._bytes(token) if keeps_stop or not stop_token else b""
        self._detokenizer.may_stop = len(self.tokens) > params.min_tokens
        piece = self._parser.add(token, data, last=stop_token or at_max_tokens)
        stopped = stop_token or self._parser.stopped
        # An incomplete tool call always reports "length", so that the client does not run it.
        reason: FinishReason = "stop" if stopped and not self._parser.inside_a_call else "length"
        is_first = len(self.tokens) == 1
        return Delta(
            token_ids=[token],
            text=piece.text,
            reasoning_content=piece.reasoning,
            tool_calls=piece.calls,
            logprobs=logprobs,
            prompt_logprobs=self.scores.rows if is_first and self.scores else None,
            queue_seconds=self._queue_seconds if is_first else None,
            result=self._result(reason) if stopped or at_max_tokens else None,
        )

    def _bytes(self, token: int) -> bytes:
        if self._tokenizer is None:
            return b""
        data = self._tokenizer.token_bytes(token)
        if data or self.job.params.skip_special_tokens or _is_marker(token, self.job.output_format):
            return data
        return self._tokenizer.control_text(token).encode()

    def _result(self, reason: FinishReason) -> Result:
        stop_token = self.tokens[-1] if self.tokens[-1] in self.job.params.stop_token_ids else None
        text, reasoning, calls = self._parser.whole()
        return Result(
            prompt_token_ids=self.job.prompt,
            token_ids=self.tokens,
            text=text,
            reasoning_content=reasoning,
            tool_calls=calls,
            logprobs=self._logprobs,
            prompt_logprobs=self.scores.rows if self.scores else None,
            finish_reason=reason,
            stop_reason=self._detokenizer.stop or stop_token,
            cached_tokens=self.cached_tokens,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )


def _is_marker(token: int, output_format: OutputFormat | None) -> bool:
    """Returns whether the token only marks out the reasoning or the tool calls of a chat."""
    if output_format is None or (markers := output_format.tokens) is None:
        return False
    of_calls = (markers.calls, markers.arguments, markers.call_id) if output_format.names else ()
    return token in (markers.think, markers.end_think, *of_calls)


def is_last(event: Event) -> bool:
    """Returns whether the event ends its request, as an error or a result does."""
    return isinstance(event, MbuildError) or event.result is not None

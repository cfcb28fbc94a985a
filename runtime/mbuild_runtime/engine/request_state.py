"""One request inside the engine: it collects tokens, and decides when it has ended."""

from collections.abc import Callable

from mbuild_runtime import _core
from mbuild_runtime.chat.output_parser import OutputParser
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.interface import Sample
from mbuild_runtime.grammar.matcher import GrammarMatcher
from mbuild_runtime.protocol.results import Delta, FinishReason, Result
from mbuild_runtime.tokenizer.interface import Tokenizer
from mbuild_runtime.utils.arrays import Mask

Event = Delta | MbuildError
Listener = Callable[[Event], None]
"""Called on the engine's thread, so it must not block. An error or a result is the last event."""


class RequestState:
    def __init__(self, job: Job, tokenizer: Tokenizer | None, listener: Listener) -> None:
        self.job = job
        self.listener = listener
        self.cached_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.tokens: list[int] = []
        self._tokenizer = tokenizer
        self._reply = OutputParser(job.params.stop, job.output_format)
        self._constraint = GrammarMatcher(job.grammar) if job.grammar else None
        self._failure: MbuildError | None = None
        self._logprobs: list[dict[int, float]] | None = None if job.params.logprobs is None else []

    @property
    def constrained(self) -> bool:
        return self._constraint is not None and self._constraint.active

    def mask(self) -> Mask:
        """For the next token. A grammar's failure ends this request alone, at that token."""
        try:
            return self._constraint.mask() if self._constraint and self.constrained else None
        except MbuildError as error:
            self._failure = error
            return None

    def advance(self, sample: Sample) -> Event:
        token = sample.token
        if self._failure:
            return self._failure
        if token == _core.NO_TOKEN:
            return MbuildError("no token can be sampled: none that is allowed has a finite logit")
        self.tokens.append(token)
        if self._constraint:
            self._constraint.add(token)
        if self._logprobs is not None:
            self._logprobs.append(dict(sample.logprobs))

        stop_token = token in self.job.stop_tokens
        full = len(self.tokens) == self.job.max_tokens
        data = self._tokenizer.token_bytes(token) if self._tokenizer and not stop_token else b""
        piece = self._reply.add(token, data, last=stop_token or full)
        stopped = stop_token or self._reply.stopped
        # Whatever cut a call short, the client must not take it for whole.
        reason: FinishReason = "stop" if stopped and not self._reply.inside_a_call else "length"
        return Delta(
            token_ids=[token],
            text=piece.text,
            reasoning_content=piece.reasoning,
            tool_calls=piece.calls,
            logprobs=self._logprobs and self._logprobs[-1:],
            result=self._result(reason) if stopped or full else None,
        )

    def _result(self, reason: FinishReason) -> Result:
        text, reasoning, calls = self._reply.whole()
        return Result(
            prompt_token_ids=self.job.prompt,
            token_ids=self.tokens,
            text=text,
            reasoning_content=reasoning,
            tool_calls=calls,
            logprobs=self._logprobs,
            finish_reason=reason,
            cached_tokens=self.cached_tokens,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )


def is_last(event: Event) -> bool:
    return isinstance(event, MbuildError) or event.result is not None

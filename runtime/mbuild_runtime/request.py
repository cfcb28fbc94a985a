"""One request inside the engine: it collects tokens, and decides when it has ended."""

from collections.abc import Callable
from dataclasses import dataclass

from mbuild_runtime import _core
from mbuild_runtime.chat.reply_text import ReplyText
from mbuild_runtime.chat.tokenizer import Tokenizer
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.interface import Sample
from mbuild_runtime.results import Delta, FinishReason, Result
from mbuild_runtime.sampling import SamplingParams

Event = Delta | MbuildError
Listener = Callable[[Event], None]
"""Called on the engine's thread, so it must not block. An error or a result is the last event."""


@dataclass(frozen=True)
class Job:
    """A request that has passed every check."""

    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_tokens: frozenset[int]


class Request:
    def __init__(self, job: Job, tokenizer: Tokenizer | None, listener: Listener) -> None:
        self.job = job
        self.listener = listener
        self.cached_tokens = 0
        self.tokens: list[int] = []
        self._tokenizer = tokenizer
        self._reply = ReplyText(job.params.stop)
        self._texts: list[str] = []
        self._logprobs: list[dict[int, float]] | None = None if job.params.logprobs is None else []

    def advance(self, sample: Sample) -> Event:
        token = sample.token
        if token == _core.NO_TOKEN:
            return MbuildError("no token can be sampled: the logits are not finite")
        self.tokens.append(token)
        if self._logprobs is not None:
            self._logprobs.append(dict(sample.logprobs))

        stop_token = token in self.job.stop_tokens
        full = len(self.tokens) == self.job.max_tokens
        data = self._tokenizer.token_bytes(token) if self._tokenizer and not stop_token else b""
        self._texts.append(self._reply.add(data, last=stop_token or full))
        stopped = stop_token or self._reply.stopped
        return Delta(
            token_ids=[token],
            text=self._texts[-1],
            logprobs=self._logprobs and self._logprobs[-1:],
            result=self._result("stop" if stopped else "length") if stopped or full else None,
        )

    def _result(self, reason: FinishReason) -> Result:
        return Result(
            prompt_token_ids=self.job.prompt,
            token_ids=self.tokens,
            text="".join(self._texts),
            logprobs=self._logprobs,
            finish_reason=reason,
            cached_tokens=self.cached_tokens,
        )


def is_last(event: Event) -> bool:
    return isinstance(event, MbuildError) or event.result is not None

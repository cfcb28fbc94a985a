"""OpenAI's two kinds of completion: the request's jobs, and its reply, whole or in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from itertools import islice
from typing import ClassVar

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import InputError, require_object
from mbuild_runtime.openai import wire
from mbuild_runtime.openai.request_fields import MAX_TOP_LOGPROBS, TEXT_MAX_TOKENS, RequestFields
from mbuild_runtime.openai.wire import Json
from mbuild_runtime.protocol.results import Delta, Result

MAX_PROMPTS = 1024


class Completion(ABC):
    """Making one tokenizes and compiles grammars, so it is done off the event loop."""

    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(
        self, fields: RequestFields, maker: InputProcessor, model: str, client: str
    ) -> None:
        self._tokenizer, self._client = maker.tokenizer, client
        self.stream = fields.flag("stream")
        options = RequestFields(require_object("stream_options", fields.take("stream_options", {})))
        self._final_usage = options.flag("include_usage")
        self._running_usage = options.flag("continuous_usage_stats")
        options.finish()
        self._with_ids = fields.flag("return_token_ids")
        self._prompts = self._read(fields, maker)
        self.jobs = fields.choices(self._prompts)
        fields.finish()

        self._n = len(self.jobs) // len(self._prompts)
        self._sent = [0] * len(self.jobs)
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if self.stream else self.whole_kind,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def _read(self, fields: RequestFields, maker: InputProcessor) -> list[Job]:
        """One job for each prompt."""

    @abstractmethod
    def _content(self, index: int, part: Delta | Result, first: bool) -> Json:
        """What a choice says."""

    @abstractmethod
    def _logprobs(self, index: int, part: Delta | Result) -> Json: ...

    def whole(self, results: list[Result]) -> Json:
        choices = [self._choice(i, result, result, True) for i, result in enumerate(results)]
        return self._reply(choices, True) | {"usage": self._usage(results)}

    def chunk(self, index: int, delta: Delta) -> Json | None:
        """None if the client would learn nothing from it."""
        first = self._sent[index] == 0
        self._sent[index] += len(delta.token_ids)
        said = delta.text or delta.reasoning_content or delta.tool_calls or delta.logprobs
        if not (first or said or delta.result or self._with_ids):
            return None
        chunk = self._reply([self._choice(index, delta, delta.result, first)], first)
        if self._running_usage:
            chunk["usage"] = _counts(len(self.jobs[index].prompt), self._sent[index])
        elif self._final_usage:
            chunk["usage"] = None
        return chunk

    def last_chunk(self, results: list[Result]) -> Json | None:
        usage = {"choices": [], "usage": self._usage(results)}
        return self._head | usage if self._final_usage else None

    def _reply(self, choices: list[Json], first: bool) -> Json:
        reply = self._head | {"choices": choices}
        if self._with_ids and first:
            reply["prompt_token_ids"] = self.jobs[choices[0]["index"]].prompt
        return reply

    def _choice(self, index: int, part: Delta | Result, end: Result | None, first: bool) -> Json:
        choice = {
            "index": index,
            **self._content(index, part, first),
            "logprobs": self._logprobs(index, part) if part.logprobs else None,
            "finish_reason": wire.finish_reason(end) if end else None,
        }
        if self._with_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def _top(self, index: int, logprobs: dict[int, float]) -> list[int]:
        return list(islice(logprobs, self.jobs[index].params.logprobs))

    def _usage(self, results: list[Result]) -> Json:
        once = results[:: self._n]  # a prompt counts once, however many choices it has
        prompt = sum(len(result.prompt_token_ids) for result in once)
        cached = {"cached_tokens": sum(result.cached_tokens for result in once)}
        counts = _counts(prompt, sum(len(result.token_ids) for result in results))
        return counts | {"prompt_tokens_details": cached}


class ChatCompletion(Completion):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _read(self, fields: RequestFields, maker: InputProcessor) -> list[Job]:
        self._with_reasoning = fields.flag("include_reasoning", True)
        wanted, top = fields.flag("logprobs"), fields.count("top_logprobs", MAX_TOP_LOGPROBS)
        if top and not wanted:
            raise InputError("top_logprobs needs logprobs to be true")
        params = fields.sampling(max_tokens=None, logprobs=(top or 0) if wanted else None)
        return [maker.chat(fields.take("messages"), params, **fields.chat_options())]

    def _content(self, index: int, part: Delta | Result, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        if part.text or first:
            message["content"] = part.text
        if part.reasoning_content and self._with_reasoning:
            message["reasoning_content"] = part.reasoning_content
        if isinstance(part, Result):
            if part.tool_calls:
                message["content"] = part.text or None
                message["tool_calls"] = wire.whole_calls(part.tool_calls)
            return {"message": message}
        if part.tool_calls:
            named = self._client.startswith("mistral-client")
            message["tool_calls"] = wire.call_deltas(part.tool_calls, always_named=named)
        return {"delta": message}

    def _logprobs(self, index: int, part: Delta | Result) -> Json:
        content = [
            self._token(token, row)
            | {"top_logprobs": [self._token(t, row) for t in self._top(index, row)]}
            for token, row in zip(part.token_ids, part.logprobs or (), strict=True)
        ]
        return {"content": content}

    def _token(self, token: int, logprobs: dict[int, float]) -> Json:
        return {
            "token": wire.token_text(self._tokenizer, token),
            "logprob": wire.finite(logprobs[token]),
            "bytes": list(self._tokenizer.token_bytes(token)) if self._tokenizer else None,
        }


class TextCompletion(Completion):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _read(self, fields: RequestFields, maker: InputProcessor) -> list[Job]:
        logprobs, echo = fields.count("logprobs", MAX_TOP_LOGPROBS), fields.flag("echo")
        if echo and logprobs is not None:
            raise InputError("echo cannot go with logprobs: a prompt's are not computed")
        fields.flag("include_reasoning")
        params = fields.sampling(max_tokens=TEXT_MAX_TOKENS, logprobs=logprobs)
        prompt = fields.take("prompt")
        several = prompt and isinstance(prompt, list) and isinstance(prompt[0], str | list)
        prompts = prompt if several else [prompt]
        if len(prompts) > MAX_PROMPTS:
            raise InputError(f"prompt lists {len(prompts)} prompts, and the limit is {MAX_PROMPTS}")
        jobs = [maker.completion(prompt, params) for prompt in prompts]
        self._echoes = [self._text_of(prompt) if echo else "" for prompt in prompts]
        self._offsets: dict[int, int] = {}
        return jobs

    def _text_of(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        data = map(self._tokenizer.token_bytes, prompt) if self._tokenizer else ()
        return b"".join(data).decode(errors="replace")

    def _content(self, index: int, part: Delta | Result, first: bool) -> Json:
        if not first:
            return {"text": part.text}
        ids = {"prompt_token_ids": self.jobs[index].prompt} if self._with_ids else {}
        return {"text": self._echoes[index // self._n] + part.text, **ids}

    def _logprobs(self, index: int, part: Delta | Result) -> Json:
        rows = list(zip(part.token_ids, part.logprobs or (), strict=True))
        offsets = []
        for token in part.token_ids:
            offsets.append(self._offsets.get(index, 0))
            data = self._tokenizer.token_bytes(token) if self._tokenizer else b""
            starts = sum(byte & 0xC0 != 0x80 for byte in data)  # a character may span tokens
            self._offsets[index] = offsets[-1] + starts
        return {
            "tokens": [wire.token_text(self._tokenizer, token) for token, _ in rows],
            "token_logprobs": [wire.finite(row[token]) for token, row in rows],
            "top_logprobs": [
                {wire.token_text(self._tokenizer, t): wire.finite(row[t]) for t in row}
                for _, row in rows
            ],
            "text_offset": offsets,
        }


def _counts(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

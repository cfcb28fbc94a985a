"""Builds OpenAI's responses, whole or as chunks: what all completions share, and a chat's."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import ClassVar

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.job import Job
from mbuild_runtime.errors import InputError, in_field
from mbuild_runtime.openai import logprobs, translate, wire
from mbuild_runtime.openai.fields import (
    ChatCompletionFields,
    ResponseFields,
    StreamOptions,
)
from mbuild_runtime.openai.json_pieces import json_chunks
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.openai.wire import Json
from mbuild_runtime.protocol.requests import ChatRequest
from mbuild_runtime.protocol.results import Delta, Result

_MAX_REQUEST_ID_LENGTH = 256


class OpenAiResponseBuilder(ABC):
    """The jobs of one HTTP request, and the state of its response. Each job is one choice.

    The constructor tokenizes and compiles grammars, so it must not run on the event loop.
    """

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _prompt_logprobs: int | None = None
    """The body's `prompt_logprobs`, which `_translate` sets."""

    def __init__(
        self,
        body: RequestBody,
        processor: InputProcessor,
        model: str,
        user_agent: str,
        check_choices: Callable[[int], None],
    ) -> None:
        self._tokenizer, self.spelling = processor.tokenizer, body.spelling
        self._mistral_sdk = user_agent.startswith("mistral-client")
        self._fields = body.read(ResponseFields)
        if len(self._fields.request_id) > _MAX_REQUEST_ID_LENGTH:
            message = f"request_id is longer than {_MAX_REQUEST_ID_LENGTH} characters"
            raise InputError(message, field="request_id")
        self.stream = self._fields.stream
        with in_field("stream_options"):
            stream_options = RequestBody(self._fields.stream_options, "stream_options")
            self._stream_options = stream_options.read(StreamOptions)
            stream_options.check_unread()
        prompts, self._n = self._translate(body)
        if self.stream and self._prompt_logprobs is not None:
            message = "prompt_logprobs cannot be streamed: use echo with logprobs, or no stream"
            raise InputError(message, field="prompt_logprobs")
        body.check_unread()
        check_choices(prompts * self._n)
        self.jobs = [replace(job, compact_logprobs=True) for job in self._process(processor)]

        self._tokens_streamed = [0] * len(self.jobs)
        self._results: dict[int, Result] = {}
        self._header = {
            "id": f"{self.id_prefix}-{self._fields.request_id or secrets.token_hex(12)}",
            "object": self.chunk_object if self.stream else self.response_object,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def _translate(self, body: RequestBody) -> tuple[int, int]:
        """Reads the body's requests. Returns the number of prompts, and of choices for each."""

    @abstractmethod
    def _process(self, processor: InputProcessor) -> list[Job]:
        """Prepares the requests that `_translate` has read."""

    @abstractmethod
    def _content(self, index: int, output: Delta | Result, first: bool) -> Json:
        """Returns the fields of a choice that hold its text and tool calls."""

    @abstractmethod
    def _logprobs(self, index: int, output: Delta | Result) -> dict[str, Iterator[object]]:
        """Returns the lists of a choice's `logprobs`, which are computed as they are read."""

    def encode_response(self, results: list[Result]) -> Iterator[bytes]:
        choices = [self._choice(i, result, result, first=True) for i, result in enumerate(results)]
        envelope = self._envelope(choices, first=True)
        if self._prompt_logprobs is not None:
            # vLLM reports them once for a chat, and in each choice of a text completion.
            holders = choices if self.response_object == "text_completion" else [envelope]
            for holder, result in zip(holders, results, strict=False):
                tokens, rows = result.prompt_token_ids, result.prompt_logprobs or ()
                holder["prompt_logprobs"] = logprobs.prompt_logprobs(
                    tokens, rows, self._prompt_logprobs, self._token_text
                )
        return json_chunks(envelope | {"choices": tuple(choices), "usage": self._usage(results)})

    def events(self, index: int, delta: Delta) -> list[Json]:
        """Returns the delta's chunk, or no chunk if the client would learn nothing from it."""
        first = self._tokens_streamed[index] == 0
        self._tokens_streamed[index] += len(delta.token_ids)
        has_content = delta.text or delta.reasoning_content or delta.tool_calls or delta.logprobs
        if not (first or has_content or delta.result or self._fields.return_token_ids):
            return []
        choice = self._choice(index, delta, delta.result, first)
        if choice["logprobs"]:
            choice["logprobs"] = {name: list(items) for name, items in choice["logprobs"].items()}
        chunk = self._envelope([choice], first)
        if self._stream_options.continuous_usage_stats:
            prompt_tokens = len(self.jobs[index].prompt)
            chunk["usage"] = _token_counts(prompt_tokens, self._tokens_streamed[index])
        elif self._stream_options.include_usage:
            chunk["usage"] = None
        if delta.result and self._mistral_sdk:
            # Mistral's API reports usage unasked, in the chunk that ends the last choice.
            self._results[index] = delta.result
            if len(self._results) == len(self.jobs):
                chunk["usage"] = self._usage([self._results[i] for i in sorted(self._results)])
        return [chunk]

    def final_events(self, results: list[Result]) -> list[Json]:
        if not self._stream_options.include_usage:
            return []
        return [self._header | {"choices": [], "usage": self._usage(results)}]

    def _envelope(self, choices: list[Json], first: bool) -> Json:
        envelope = self._header | {"choices": choices}
        if self._fields.return_token_ids and first:
            envelope["prompt_token_ids"] = self.jobs[choices[0]["index"]].prompt
        return envelope

    def _choice(
        self, index: int, output: Delta | Result, result: Result | None, first: bool
    ) -> Json:
        choice = {
            "index": index,
            **self._content(index, output, first),
            "logprobs": None if output.logprobs is None else self._logprobs(index, output),
            "finish_reason": wire.finish_reason(result) if result else None,
            "stop_reason": result.stop_reason if result else None,
        }
        if self._fields.return_token_ids:
            choice["token_ids"] = output.token_ids
        return choice

    def _token_text(self, token: int) -> str:
        tokenizer = None if self._fields.return_tokens_as_token_ids else self._tokenizer
        return wire.token_text(tokenizer, token)

    def _usage(self, results: list[Result]) -> Json:
        per_prompt = results[:: self._n]  # a prompt counts once, however many choices it has
        prompt_tokens = sum(len(result.prompt_token_ids) for result in per_prompt)
        details = {"cached_tokens": sum(result.cached_tokens for result in per_prompt)}
        counts = _token_counts(prompt_tokens, sum(len(result.token_ids) for result in results))
        return counts | {"prompt_tokens_details": details}


class ChatResponseBuilder(OpenAiResponseBuilder):
    id_prefix = "chatcmpl"
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _translate(self, body: RequestBody) -> tuple[int, int]:
        fields = body.read(ChatCompletionFields)
        self._request: ChatRequest = translate.chat_completion_request(body, fields)
        self._prompt_logprobs = fields.prompt_logprobs
        self._return_prompt_text, self._prompt_text = fields.return_prompt_text, ""
        last = self._request.messages[-1]
        # With no generation prompt, the reply goes on in the last message's role.
        self._role = "assistant" if self._request.options.add_generation_prompt else last.role
        self._echo = "\n".join(last.texts) if self._fields.echo and last.role == self._role else ""
        return 1, self._request.n

    def _process(self, processor: InputProcessor) -> list[Job]:
        jobs = processor.process(self._request)
        if self._return_prompt_text:
            self._prompt_text = wire.prompt_text(self._tokenizer, jobs[0].prompt, controls=True)
        return jobs

    def _envelope(self, choices: list[Json], first: bool) -> Json:
        envelope = super()._envelope(choices, first)
        if first and self._return_prompt_text:
            envelope["prompt_text"] = self._prompt_text
        return envelope

    def _content(self, index: int, output: Delta | Result, first: bool) -> Json:
        message: Json = {"role": self._role} if first else {}
        text = self._echo + output.text if first else output.text
        if text or first:
            message["content"] = text
        if output.reasoning_content and self._fields.include_reasoning:
            message["reasoning_content"] = output.reasoning_content
        if isinstance(output, Result):
            if output.tool_calls:
                message["content"] = text or None
                message["tool_calls"] = wire.tool_calls(output.tool_calls)
            return {"message": message}
        if output.tool_calls:
            message["tool_calls"] = wire.tool_call_deltas(
                output.tool_calls, named=self._mistral_sdk
            )
        return {"delta": message}

    def _logprobs(self, index: int, output: Delta | Result) -> dict[str, Iterator[object]]:
        def entry(token: int, row: dict[int, float]) -> Json:
            likeliest = islice(row, self.jobs[index].params.logprobs)
            top = [self._token_logprob(other, row) for other in likeliest]
            return self._token_logprob(token, row) | {"top_logprobs": top}

        return {"content": map(entry, output.token_ids, output.logprobs or ())}

    def _token_logprob(self, token: int, row: dict[int, float]) -> Json:
        return {
            "token": self._token_text(token),
            "logprob": wire.finite(row[token]),
            "bytes": list(self._tokenizer.token_bytes(token)) if self._tokenizer else None,
        }


def _token_counts(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}

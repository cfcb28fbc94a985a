"""Builds OpenAI's response to a text completion, which may echo and score its prompt."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.job import Job
from mbuild_runtime.openai import logprobs, translate, wire
from mbuild_runtime.openai.fields import (
    TextCompletionFields,
)
from mbuild_runtime.openai.request_body import RequestBody
from mbuild_runtime.openai.responses import OpenAiResponseBuilder
from mbuild_runtime.openai.wire import Json
from mbuild_runtime.protocol.logprob_table import Row
from mbuild_runtime.protocol.requests import CompletionRequest
from mbuild_runtime.protocol.results import Delta, Result

_ECHOED_TOKENS_PER_CHUNK = 256


class TextResponseBuilder(OpenAiResponseBuilder):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def _translate(self, body: RequestBody) -> tuple[int, int]:
        fields = body.read(TextCompletionFields)
        self._prompt_logprobs = fields.prompt_logprobs
        # Scorers ask for no new token. The engine always samples one, which is then left out.
        self._only_echo = self._fields.echo and body.replace_value("max_tokens", 0, 1)
        self._requests = translate.text_completion_requests(body, fields, echo=self._fields.echo)
        self._text_offsets: dict[int, int] = {}
        return len(self._requests), self._requests[0].n

    def _process(self, processor: InputProcessor) -> list[Job]:
        jobs = processor.process_completions(self._requests)
        self._echoes = list(map(self._echo, self._requests, jobs[:: self._n]))
        return jobs

    def encode_response(self, results: list[Result]) -> Iterator[bytes]:
        return super().encode_response(list(map(self._trimmed, results)))

    def final_events(self, results: list[Result]) -> list[Json]:
        return super().final_events(list(map(self._trimmed, results)))

    def events(self, index: int, delta: Delta) -> list[Json]:
        if self._only_echo and delta.result:
            result = self._trimmed(delta.result)
            rows: list[dict[int, float]] | None = None if delta.logprobs is None else []
            delta = replace(delta, token_ids=[], text="", logprobs=rows, result=result)
        chunks = super().events(index, delta)
        return _split_logprobs(chunks[0]) if delta.prompt_logprobs else chunks

    def _trimmed(self, result: Result) -> Result:
        if not self._only_echo:
            return result
        rows: list[dict[int, float]] | None = None if result.logprobs is None else []
        return replace(
            result, token_ids=[], text="", logprobs=rows, finish_reason="length", stop_reason=None
        )

    def _echo(self, request: CompletionRequest, job: Job) -> str:
        if not self._fields.echo:
            return ""
        if isinstance(request.prompt, str) and not job.truncated:
            return request.prompt
        controls = not request.params.skip_special_tokens
        return wire.prompt_text(self._tokenizer, job.prompt, controls=controls)

    def _content(self, index: int, output: Delta | Result, first: bool) -> Json:
        echo = self._echoes[index // self._n] if first else ""
        content: Json = {"text": echo + output.text}
        if first and self._fields.return_token_ids:
            content["prompt_token_ids"] = self.jobs[index].prompt
        return content

    def _logprobs(self, index: int, output: Delta | Result) -> dict[str, Iterator[object]]:
        job, echo = self.jobs[index], self._echoes[index // self._n]
        prompt_rows = (self._fields.echo and output.prompt_logprobs) or ()
        prompt = job.prompt if prompt_rows else []

        def positions() -> Iterator[tuple[int, Row | None]]:
            yield from zip(prompt, prompt_rows, strict=True)
            yield from zip(output.token_ids, output.logprobs or (), strict=True)

        offsets = chain(
            logprobs.echo_offsets(self._tokenizer, prompt, echo),
            self._offsets(index, output.token_ids, len(echo)),
        )
        return logprobs.text_logprobs(
            positions, offsets, job.params.logprobs or 0, self._token_text
        )

    def _offsets(self, index: int, tokens: list[int], start: int) -> Iterator[int]:
        for token in tokens:
            offset = self._text_offsets.get(index, start)
            data = self._tokenizer.token_bytes(token) if self._tokenizer else b""
            self._text_offsets[index] = offset + logprobs.characters(data)
            yield offset


def _split_logprobs(chunk: Json) -> list[Json]:
    """Moves most of an echoed prompt's log-probabilities into small chunks before this one."""
    [choice] = chunk["choices"]
    lists, size = choice["logprobs"], _ECHOED_TOKENS_PER_CHUNK
    *earlier, choice["logprobs"] = (
        {name: items[start : start + size] for name, items in lists.items()}
        for start in range(0, len(lists["tokens"]), size)
    )
    empty = {"index": choice["index"], "text": "", "finish_reason": None}
    return [*(chunk | {"choices": [empty | {"logprobs": each}]} for each in earlier), chunk]

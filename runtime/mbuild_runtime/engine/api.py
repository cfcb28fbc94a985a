"""`Engine`, the public Python interface to a compiled engine."""

import os
import queue
import weakref
from collections.abc import AsyncGenerator, Mapping, Sequence, Sized
from contextlib import aclosing
from numbers import Integral
from typing import Any, Self, TypedDict, Unpack, cast, overload

from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.request_state import Event, is_last
from mbuild_runtime.engine.runner import Runner
from mbuild_runtime.errors import InputError, MbuildError
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.protocol.requests import ChatFields, CompletionRequest, read_chat_request
from mbuild_runtime.protocol.results import Delta, EngineStats, Result
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.structs import read_keywords

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_DEFAULT_PARAMS = SamplingParams()


class ChatOptions(TypedDict, total=False):
    """The keyword arguments of a chat. They mean what they do in an OpenAI or vLLM request."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    continue_final_message: bool
    add_generation_prompt: bool
    add_special_tokens: bool
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None


class Engine:
    """Runs an engine folder. docs/running.md describes the options.

    Any number of threads and tasks may use an engine at once, and their requests share its batch.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        max_batch_tokens: int = 512,
        prefix_cache: bool = True,
        speculate: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        kv_cache_bytes: int | None = None,
        image_cache_bytes: int | None = None,
        threads: int | None = None,
        device: str | None = None,
        executor: str | None = None,
    ) -> None:
        self._runner = Runner(
            folder,
            ImageSources(files=True),
            max_batch_tokens=max_batch_tokens,
            prefix_cache=prefix_cache,
            speculate=speculate,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            kv_cache_bytes=kv_cache_bytes,
            image_cache_bytes=image_cache_bytes,
            threads=threads,
            device=device,
            executor=executor,
        )
        self._processor = self._runner.input_processor
        self._close = weakref.finalize(self, self._runner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the engine's threads and memory. Requests that are still open get an error."""
        self._close()

    @property
    def takes_text(self) -> bool:
        """Whether the engine has a tokenizer. Without one, prompts must be token ids."""
        return self._processor.tokenizer is not None

    @property
    def takes_messages(self) -> bool:
        """Whether the engine can chat, which needs a tokenizer and a chat template."""
        return self._processor.tokenizer is not None and self._processor.tokenizer.has_chat

    def stats(self) -> EngineStats:
        """Returns the state of the queue and the KV cache after the last step."""
        return self._runner.loop.stats

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Result]:
        """Completes each prompt. If any prompt is invalid, none of them runs.

        `params` is either shared by all the prompts, or a list with an entry for each.
        """
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        batch = cast(Sequence[Prompt], [prompts] if single else prompts)
        requests = list(map(CompletionRequest, batch, _params_of_each(params, batch, "prompts")))
        return self._complete(self._processor.process_completions(requests))

    @overload
    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Result: ...

    @overload
    def chat(
        self,
        messages: Sequence[Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]: ...

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Unpack[ChatOptions],
    ) -> Result | list[Result]:
        """Returns the assistant's reply to OpenAI-style messages.

        A list of conversations gives a list of replies, and none runs if any is invalid. Their
        `params` is either shared, or a list with an entry for each.
        """
        if not _is_batch(messages):
            return self._complete([self._chat_job(messages, params, options)])[0]
        jobs = []
        for index, each in enumerate(_params_of_each(params, messages, "conversations")):
            try:
                jobs.append(self._chat_job(messages[index], each, options))
            except InputError as error:
                raise type(error)(f"conversation {index}: {error}", field=error.field) from None
        return self._complete(jobs)

    def tokenize(self, prompt: str | Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """Returns the ids that `generate` would give a text, or that `chat` would give messages.

        The prompt may be longer than the context. A text takes only `add_special_tokens`.
        """
        fields = read_keywords(ChatFields, options)
        if not isinstance(prompt, str):
            return self._processor.tokenize(read_chat_request(prompt, fields, _DEFAULT_PARAMS))
        if others := sorted(options.keys() - {"add_special_tokens"}):
            raise InputError(f"{others[0]} applies to messages, not to a text", field=others[0])
        adds_start = fields.add_special_tokens or options.get("add_special_tokens") is None
        request = CompletionRequest(prompt, _DEFAULT_PARAMS, add_special_tokens=adds_start)
        return self._processor.tokenize(request)

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """Yields the reply as it is generated. Closing the stream cancels the request."""
        return self._stream(self._completion_job(prompt, params))

    def stream_chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Delta, None]:
        """Streams the assistant's reply to OpenAI-style messages, as `stream` does for a prompt."""
        return self._stream(self._chat_job(messages, params, options))

    def _completion_job(self, prompt: Prompt, params: SamplingParams | None) -> Job:
        return self._processor.process(CompletionRequest(prompt, _params_or_default(params)))[0]

    def _chat_job(self, messages: object, params: object, options: ChatOptions) -> Job:
        fields = read_keywords(ChatFields, options)
        request = read_chat_request(messages, fields, _params_or_default(params))
        return self._processor.process(request)[0]

    def _complete(self, jobs: list[Job]) -> list[Result]:
        last_events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()

        def listen(index: int, event: Event) -> None:
            if is_last(event):
                last_events.put((index, event))

        ids = self._runner.submit(jobs, listen)
        results: dict[int, Result] = {}
        try:
            while len(results) < len(jobs):
                index, event = last_events.get()
                if isinstance(event, MbuildError):
                    raise event
                results[index] = cast(Result, event.result)
        finally:
            self._runner.loop.cancel(ids)
        return [results[index] for index in range(len(jobs))]

    async def _stream(self, job: Job) -> AsyncGenerator[Delta, None]:
        async with aclosing(self._runner.stream([job])) as deltas:
            async for _, delta in deltas:
                yield delta


def _is_batch(messages: object) -> bool:
    first = messages[0] if isinstance(messages, list | tuple) and messages else None
    return isinstance(first, list | tuple)


def _params_of_each(params: object, batch: Sized, noun: str) -> list[SamplingParams]:
    each = params if isinstance(params, Sequence) else [params] * len(batch)
    if len(each) != len(batch):
        raise InputError(f"there are {len(batch)} {noun}, but {len(each)} SamplingParams")
    return list(map(_params_or_default, each))


def _params_or_default(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        message = f"params must be SamplingParams, not {type(params).__name__}"
        raise InputError(message, field="params")
    return params or _DEFAULT_PARAMS

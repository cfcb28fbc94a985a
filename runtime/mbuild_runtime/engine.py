"""The public face of a running engine."""

import asyncio
import contextlib
import os
import queue
import warnings
import weakref
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self, cast

from mbuild_runtime import _core
from mbuild_runtime.admission import Admission
from mbuild_runtime.chat.messages import read_messages
from mbuild_runtime.chat.tokenizer import Tokenizer, open_tokenizer
from mbuild_runtime.errors import InputError, MbuildError, require_integer, require_text
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.manifest import TOKENIZER
from mbuild_runtime.kv_cache import KvGeometry
from mbuild_runtime.loop import StepLoop
from mbuild_runtime.request import Event, Job, Request, is_last
from mbuild_runtime.results import Delta, EngineStats, Result
from mbuild_runtime.sampling import SamplingParams

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

_MAX_POSITIONS = 2**24  # float32, in which RoPE takes its angles, holds no odd number past this
_MAX_STEP_ROWS = 2**31 - 1


class Engine:
    """Runs an engine folder. Any number of threads and tasks may use it at once, and their
    requests share its batch. docs/running.md describes the options.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        max_batch_tokens: int = 512,
        prefix_cache: bool = True,
        speculate: str = "off",
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        kv_cache_bytes: int | None = None,
        threads: int | None = None,
        device: str | None = None,
        executor: str | None = None,
    ) -> None:
        step_rows = min(require_integer("max_batch_tokens", max_batch_tokens, 1), _MAX_STEP_ROWS)
        sequences = require_integer("max_num_seqs", max_num_seqs, 1, _MAX_STEP_ROWS)
        if not isinstance(prefix_cache, bool):
            raise InputError(f"prefix_cache must be true or false, not {prefix_cache!r}")
        if speculate != "off":
            raise InputError(f"speculate must be 'off', not {speculate!r}")

        opened = EngineFolder(Path(folder))
        spec = opened.spec
        context = _context(max_model_len, spec.max_positions)
        self._tokenizer = open_tokenizer(opened.path / TOKENIZER)
        limits = Limits(
            context=context, sequences=sequences, step_rows=step_rows, kv_cache_bytes=kv_cache_bytes
        )
        runner = open_executor(opened, limits, device=device, executor=executor, threads=threads)
        geometry = KvGeometry(spec)
        self._admission = Admission(spec, context, geometry, runner.pages)
        self._loop = StepLoop(
            _core.Scheduler(
                runner.pages, geometry.windows, runner.step_rows, sequences, prefix_cache
            ),
            runner,
        )
        self._close = weakref.finalize(self, self._loop.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the engine's threads and memory. Requests that are still open get an error."""
        self._close()

    @property
    def takes_text(self) -> bool:
        """False if the checkpoint had no tokenizer."""
        return self._tokenizer is not None

    @property
    def takes_messages(self) -> bool:
        """False if the checkpoint had no tokenizer, or no chat template."""
        return self._tokenizer is not None and self._tokenizer.has_chat

    def stats(self) -> EngineStats:
        """As of the last step."""
        return self._loop.stats

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Result]:
        """Completes each prompt, with shared or its own params. If one is refused, none runs."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        batch = cast(Sequence[Prompt], [prompts] if single else prompts)
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise InputError(f"there are {len(batch)} prompts, but {len(each)} SamplingParams")
        return self._complete([self._job(*pair) for pair in zip(batch, each, strict=True)])

    def chat(self, messages: Messages, params: SamplingParams | None = None) -> Result:
        """The assistant's reply to OpenAI-style messages."""
        return self._complete([self._job(self._encode_chat(messages), params)])[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """Yields the completion as it is generated. Closing the stream cancels the request."""
        return self._stream(self._job(prompt, params))

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None
    ) -> AsyncGenerator[Delta, None]:
        """As `stream`, for OpenAI-style messages."""
        return self.stream(self._encode_chat(messages), params)

    def _tokenizer_for(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(f"this engine has no tokenizer, so it takes token ids, not {purpose}")
        return self._tokenizer

    def _encode_chat(self, messages: Messages) -> list[int]:
        return self._tokenizer_for("messages").encode_chat(read_messages(messages))

    def _job(self, prompt: Prompt, params: SamplingParams | None) -> Job:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise InputError(f"params must be SamplingParams, not {type(params).__name__}")
        if params.stop:
            self._tokenizer_for("stop strings")
        if isinstance(prompt, str):
            prompt = self._tokenizer_for("text").encode(require_text("the prompt", prompt))
        elif isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Iterable):
            raise InputError(f"a prompt is a string or token ids, not {type(prompt).__name__}")
        return self._admission.check(prompt, params)

    def _complete(self, jobs: list[Job]) -> list[Result]:
        endings: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()

        def request(index: int) -> Request:
            def listen(event: Event) -> None:
                if is_last(event):
                    endings.put((index, event))

            return Request(jobs[index], self._tokenizer, listen)

        ids = self._loop.submit([request(index) for index in range(len(jobs))])
        results: dict[int, Result] = {}
        try:
            while len(results) < len(jobs):
                index, event = endings.get()
                if isinstance(event, MbuildError):
                    raise event
                results[index] = cast(Result, event.result)
        finally:
            self._loop.cancel(ids)
        return [results[index] for index in range(len(jobs))]

    async def _stream(self, job: Job) -> AsyncGenerator[Delta, None]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def listen(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                event_loop.call_soon_threadsafe(events.put_nowait, event)

        ids = self._loop.submit([Request(job, self._tokenizer, listen)])
        try:
            while True:
                event = await events.get()
                if isinstance(event, MbuildError):
                    raise event
                yield event
                if event.result:
                    return
        finally:
            self._loop.cancel(ids)


def _context(requested: int | None, trained: int) -> int:
    if requested is None:
        return min(trained, _MAX_POSITIONS)
    if require_integer("max_model_len", requested, 2, _MAX_POSITIONS) > trained:
        warnings.warn(
            f"max_model_len {requested} is past the {trained} positions in the model's config, "
            "so answers may degrade there",
            stacklevel=3,
        )
    return int(requested)

"""An open engine: what `Engine`, the HTTP server and the Triton model are each a face of."""

import asyncio
import contextlib
import os
import warnings
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mbuild_runtime import _core
from mbuild_runtime.distributed.torchrun import torchrun_rank
from mbuild_runtime.engine.admission import Admission
from mbuild_runtime.engine.image_scheduler import ImageScheduler
from mbuild_runtime.engine.input_processor import InputProcessor
from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.engine.request_state import Event, RequestState
from mbuild_runtime.errors import MbuildError, require_flag, require_integer
from mbuild_runtime.executors.choose import open_executor
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import TOKENIZER
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.images.placement import MAX_IMAGES
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.protocol.results import Delta
from mbuild_runtime.speculation.choose import open_proposer
from mbuild_runtime.speculation.cost import StepCost
from mbuild_runtime.speculation.speculator import Speculator
from mbuild_runtime.tokenizer.choose import open_tokenizer

_MAX_POSITIONS = 2**24  # float32, in which RoPE takes its angles, holds no odd number past this
_MAX_INT32 = 2**31 - 1
_SAMPLES_FOR_ONE_DRAFT = 16
_INLINE_ONLY = ImageSources()


class Runner:
    def __init__(
        self,
        folder: str | os.PathLike[str],
        sources: ImageSources = _INLINE_ONLY,
        /,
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
        max_batch_tokens = min(require_integer("max_batch_tokens", max_batch_tokens, 1), _MAX_INT32)
        self.max_num_seqs = require_integer("max_num_seqs", max_num_seqs, 1, _MAX_INT32)
        require_flag("prefix_cache", prefix_cache)

        self.folder = EngineFolder(Path(folder))
        spec, tokenizer = self.folder.spec, open_tokenizer(self.folder.path / TOKENIZER)
        limits = Limits(
            context=_context(max_model_len, spec.max_positions),
            sequences=max(self.max_num_seqs, _SAMPLES_FOR_ONE_DRAFT),
            max_batch_tokens=max_batch_tokens,
            kv_cache_bytes=None
            if kv_cache_bytes is None
            else require_integer("kv_cache_bytes", kv_cache_bytes, 1),
        )
        cells = _image_cells(spec, limits.context, image_cache_bytes)
        where: dict[str, Any] = {"device": device, "executor": executor, "threads": threads}
        leading = not torchrun_rank(spec.tp)
        mode = speculate if leading else "off"
        proposer = open_proposer(mode, self.folder, limits, partial(open_executor, **where))
        hardware: Executor
        try:
            if spec.tp == 1:
                hardware = open_executor(self.folder, limits, **where)
            else:
                from mbuild_runtime.distributed.leader import ShardedExecutor

                hardware = sharded = ShardedExecutor(self.folder, limits, **where)
        except BaseException:
            if proposer:
                proposer.close()
            raise
        geometry, pages = KvGeometry(spec), hardware.pages
        self.input_processor = InputProcessor(
            tokenizer, Admission(spec, limits.context, geometry, pages, cells), sources
        )
        encoder, samples = hardware.encoder, min(limits.sequences, hardware.max_batch_tokens)
        self.loop = StepLoop(
            _core.Scheduler(
                pages, geometry.windows, hardware.max_batch_tokens, self.max_num_seqs, prefix_cache
            ),
            hardware,
            ImageScheduler(encoder, spec, cells, hardware.max_batch_tokens) if encoder else None,
            Speculator(
                proposer,
                StepCost(self.folder),
                memory_bound_tokens=hardware.memory_bound_tokens,
                max_samples=samples,
            )
            if proposer
            else None,
        )
        if spec.tp > 1:
            sharded.watch(self.loop.fail)

    def submit(self, jobs: Sequence[Job], listener: Callable[[int, Event], None]) -> list[int]:
        """`listener` is given a job's index with each of its events. Returns the ids to cancel."""
        tokenizer = self.input_processor.tokenizer
        return self.loop.submit(
            [
                RequestState(job, tokenizer, partial(listener, index))
                for index, job in enumerate(jobs)
            ]
        )

    async def stream(
        self, jobs: Sequence[Job], watch: Callable[[int, Event], None] | None = None
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Until all have ended, or one fails. Closing it cancels the rest.

        `watch` sees each event on the engine's thread, however slowly the stream is read.
        """
        events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def listen(index: int, event: Event) -> None:
            if watch:
                watch(index, event)
            with contextlib.suppress(RuntimeError):  # the reader's event loop has closed
                event_loop.call_soon_threadsafe(events.put_nowait, (index, event))

        ids, remaining = self.submit(jobs, listen), len(jobs)
        try:
            while remaining:
                if not events.empty():
                    await asyncio.sleep(0)  # or a reader that is behind would starve the others
                index, event = await events.get()
                if isinstance(event, MbuildError):
                    raise event
                remaining -= event.result is not None
                yield index, event
        finally:
            self.loop.cancel(ids)


async def until(gone: Coroutine[Any, Any, None], work: Coroutine[Any, Any, None]) -> bool:
    """Does a client's work, unless the client goes first. Returns whether it was done."""
    watching, working = asyncio.create_task(gone), asyncio.create_task(work)
    try:
        await asyncio.wait([watching, working], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        working.cancel()
    if done := working.done():
        working.result()
    return done


def _image_cells(spec: DecoderSpec, context: int, cache_bytes: int | None) -> int:
    """By default, as many as one request can have. Memory is taken only as it is used."""
    if cache_bytes is not None:
        return require_integer("image_cache_bytes", cache_bytes, 1) // (4 * spec.hidden_size)
    return min(MAX_IMAGES * spec.vision.max_cells, context) if spec.vision else 0


def _context(requested: int | None, trained: int) -> int:
    if requested is None:
        return min(trained, _MAX_POSITIONS)
    if require_integer("max_model_len", requested, 2, _MAX_POSITIONS) > trained:
        warnings.warn(
            f"max_model_len {requested} is past the {trained} positions in the model's config, "
            "so answers may degrade there",
            stacklevel=4,
        )
    return int(requested)

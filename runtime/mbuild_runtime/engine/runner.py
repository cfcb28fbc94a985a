"""`Runner` owns the model, the scheduler and the step thread behind every front end."""

import os
import threading
import warnings
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack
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
from mbuild_runtime.engine.options import MAX_INT32, MAX_POSITIONS, EngineOptions
from mbuild_runtime.engine.request_state import Event, RequestState
from mbuild_runtime.engine.stream import stream_jobs
from mbuild_runtime.engine.watchdog import Watchdog, seconds_for_work
from mbuild_runtime.errors import MbuildError
from mbuild_runtime.executors.choose import GPU_EXECUTORS, choose_gpu, open_executor
from mbuild_runtime.executors.cpu.executor import choose_kernels
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import TOKENIZER
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.grammar.compiler import GrammarCompiler
from mbuild_runtime.images.placement import MAX_IMAGES
from mbuild_runtime.images.sources import ImageSources
from mbuild_runtime.protocol.results import Delta
from mbuild_runtime.speculation.choose import open_proposer, open_speculator
from mbuild_runtime.tokenizer.choose import open_tokenizer
from mbuild_runtime.utils import host
from mbuild_runtime.utils.structs import read_keywords
from mbuild_runtime.utils.units import format_bytes

_MIN_SAMPLED_SEQUENCES = 16  # leaves room to verify draft tokens, even if max_num_seqs is 1
_SECONDS_TO_UNWIND = 2
_INLINE_ONLY = ImageSources()


class Runner:
    """An open engine folder. `options` are the fields of `EngineOptions`."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        sources: ImageSources = _INLINE_ONLY,
        /,
        **options: Any,
    ) -> None:
        self._config = config = read_keywords(EngineOptions, options)
        self.max_num_seqs = config.max_num_seqs
        self.folder = EngineFolder(Path(folder))
        spec, tokenizer = self.folder.spec, open_tokenizer(self.folder.path / TOKENIZER)
        limits = Limits(
            context=_context_length(config.max_model_len, spec.max_positions),
            sequences=max(config.max_num_seqs, _MIN_SAMPLED_SEQUENCES),
            max_batch_tokens=min(config.max_batch_tokens, MAX_INT32),
            kv_cache_bytes=config.kv_cache_bytes,
        )
        cells = _image_cache_cells(spec, limits.context, config.image_cache_bytes)
        hardware: dict[str, Any] = {
            "device": config.device,
            "executor": config.executor,
            "threads": config.threads,
        }
        mode = "off" if torchrun_rank(spec.tp) else config.speculate  # only rank 0 proposes
        proposer = open_proposer(mode, self.folder, limits, partial(open_executor, **hardware))
        executor: Executor
        with ExitStack() as on_failure:
            if proposer:
                on_failure.callback(proposer.close)
            if spec.tp == 1:
                executor = open_executor(self.folder, limits, **hardware)
            else:
                from mbuild_runtime.distributed.leader import ShardedExecutor

                executor = sharded = ShardedExecutor(self.folder, limits, **hardware)
            on_failure.callback(executor.close)
            speculator = None
            if proposer:
                speculator = open_speculator(proposer, self.folder, executor, limits)
            on_failure.pop_all()

        geometry, pages, step_tokens = KvGeometry(spec), executor.pages, executor.max_batch_tokens
        self._context, self._pages = limits.context, pages
        self._is_on_gpu = executor.runs_ahead  # only a GPU's executor runs ahead
        admission = Admission(spec, limits.context, geometry, pages, cells)
        grammars = GrammarCompiler(
            self.folder.path / TOKENIZER, spec.vocab_size, spec.eos_token_ids
        )
        defaults = self.folder.manifest.sampling_defaults
        self.input_processor = InputProcessor(tokenizer, admission, sources, grammars, defaults)
        scheduler = _core.Scheduler(
            pages, geometry.windows, step_tokens, config.max_num_seqs, config.prefix_cache
        )
        image_scheduler = None
        if executor.encoder:
            image_scheduler = ImageScheduler(executor.encoder, spec, cells, step_tokens)
        self.loop = StepLoop(scheduler, executor, image_scheduler, speculator, grammars)
        self._end_ranks = sharded.abort if spec.tp > 1 else lambda: None
        work = seconds_for_work(spec, step_tokens, limits.context, on_gpu=self._is_on_gpu)
        self._watchdog = Watchdog(self.loop, work, self._end_ranks)
        if spec.tp > 1:
            sharded.watch(self.loop.abort)

    def describe(self) -> str:
        """Returns where the engine runs and how much it holds, as `name=value` pairs for a log."""
        config, geometry = self._config, KvGeometry(self.folder.spec)
        if self._is_on_gpu and (found := choose_gpu(self.folder, config.device, config.executor)):
            gpu, target = found
            hardware = f'device=cuda:{gpu.index} gpu="{gpu.name}" target={target}'
            executor = config.executor or GPU_EXECUTORS[0]
        else:
            hardware = f"device=cpu threads={config.threads or host.usable_threads()}"
            executor = choose_kernels(config.executor)
        size = format_bytes(self._pages * geometry.page_bytes).replace(" ", "")
        tokens = self._pages // len(geometry.windows) * _core.PAGE_TOKENS
        return (
            f"{hardware} executor={executor} tp={self.folder.spec.tp} context={self._context} "
            f"kv_cache={size} kv_pages={self._pages} kv_tokens={tokens} "
            f"max_num_seqs={self.max_num_seqs}"
        )

    def close(self, timeout: float | None = None) -> bool:
        """Stops the engine, and returns whether its thread has ended.

        It waits for the current step until that is found to hang, or for `timeout` seconds.
        """
        self.loop.close(0)
        # The garbage collector may close an abandoned engine from any thread, these included.
        if threading.current_thread() in (self.loop.thread, self._watchdog.thread):
            return False
        self._watchdog.thread.join(timeout)
        if self.loop.thread.is_alive():
            self.loop.abort(MbuildError("the engine is closed"))
            self._end_ranks()
            self.loop.close(_SECONDS_TO_UNWIND)
        return not self.loop.thread.is_alive()

    def submit(self, jobs: Sequence[Job], listener: Callable[[int, Event], None]) -> list[int]:
        """Starts the jobs and returns their ids. `listener` gets each event and its job's index."""
        tokenizer = self.input_processor.tokenizer
        return self.loop.submit(
            [
                RequestState(job, tokenizer, partial(listener, index))
                for index, job in enumerate(jobs)
            ]
        )

    def stream(
        self,
        jobs: Sequence[Job],
        observer: Callable[[int, Event], None] | None = None,
        on_submit: Callable[[], None] = lambda: None,
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Runs the jobs, and yields each delta with its job's index. See `stream_jobs`.

        The jobs start when the stream is first read, and `on_submit` is called then.
        """

        def submit(listener: Callable[[int, Event], None]) -> list[int]:
            ids = self.submit(jobs, listener)
            on_submit()
            return ids

        return stream_jobs(self.loop, submit, observer)


def _image_cache_cells(spec: DecoderSpec, context: int, cache_bytes: int | None) -> int:
    """Returns how many image embeddings the cache holds: by default, all of one request's."""
    if cache_bytes is not None:
        return cache_bytes // (4 * spec.hidden_size)
    return min(MAX_IMAGES * spec.vision.max_cells, context) if spec.vision else 0


def _context_length(requested: int | None, trained: int) -> int:
    if requested is None:
        return min(trained, MAX_POSITIONS)
    if requested > trained:
        warnings.warn(
            f"max_model_len {requested} is past the {trained} positions in the model's config, "
            "so replies may degrade there",
            stacklevel=4,
        )
    return requested

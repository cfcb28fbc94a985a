"""Stage 4: measures a whole engine's speed through the real step loop, with random weights."""

import queue
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from mbuild.output.weights import stored_types
from mbuild_runtime import SamplingParams, _core
from mbuild_runtime.engine.job import Job
from mbuild_runtime.engine.loop import StepLoop
from mbuild_runtime.engine.request_state import Event, RequestState, is_last
from mbuild_runtime.executors.gpu.executor import GpuExecutor
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.executors.interface import Encoder, Limits
from mbuild_runtime.format.spec import DecoderSpec, VisionSpec
from mbuild_runtime.images.patches import cut_into_patches, pack
from random_weights import random_weights

_GREEDY = SamplingParams(temperature=0)


@dataclass(frozen=True)
class Workload:
    streams: Sequence[int] = (1, 16, 128)
    prompt: int = 512
    reply: int = 192
    prefills: Sequence[int] = (2048, 32768)
    max_batch_tokens: int = 2048
    repeats: int = 3


def token_times(loop: StepLoop, streams: int, prompt: int, reply: int) -> list[list[float]]:
    """Returns the arrival time of each token of each stream, in seconds from the start."""
    ends: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def request(times: list[float]) -> RequestState:
        def listen(event: Event) -> None:
            times.append(time.perf_counter() - start)
            if is_last(event):
                ends.put(event)

        tokens = np.random.default_rng().integers(20, 500, prompt).tolist()
        return RequestState(Job(tokens, _GREEDY, reply, frozenset()), None, listen)

    times: list[list[float]] = [[] for _ in range(streams)]
    requests, start = list(map(request, times)), time.perf_counter()
    loop.submit(requests)
    for _ in range(streams):
        if isinstance(end := ends.get(), Exception):
            raise end
    return times


def decode_rate(loop: StepLoop, streams: int, prompt: int, reply: int) -> float:
    """Returns the tokens per second while every stream is decoding."""
    times = token_times(loop, streams, prompt, reply)
    ticks = [t for t in times[-1] if t <= min(each[-1] for each in times)]
    return streams * (len(ticks) - 1) / (ticks[-1] - ticks[0])


def encoder_figures(encoder: Encoder, vision: VisionSpec, repeats: int) -> dict[str, float]:
    """Times the encoder on the largest image, including the copies to and from the GPU."""
    side = round(vision.max_cells**0.5) * vision.patch_size * vision.merge_size
    image = np.random.default_rng(0).standard_normal((3, side, side), np.float32)
    patches, times = pack([cut_into_patches(image, vision)]), []
    for _ in range(repeats):
        start, flops = time.perf_counter(), sum(encoder.encode(patches))
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    return {"patches": len(patches.pixels), "seconds": seconds, "TFLOP/s": flops / seconds / 1e12}


def step_loop(executor: GpuExecutor, spec: DecoderSpec, streams: int) -> StepLoop:
    windows, rows = spec.groups.windows, executor.max_batch_tokens
    return StepLoop(_core.Scheduler(executor.pages, windows, rows, streams, False), executor)


def run(target: GpuTarget, work: Workload) -> dict[str, Any]:
    spec, streams, longest = target.folder.spec, max(work.streams), max(work.prefills)
    limits = Limits(
        context=longest + work.reply,
        sequences=streams,
        max_batch_tokens=work.max_batch_tokens,
        kv_cache_bytes=None,
    )
    weights, start = random_weights(stored_types(spec)), time.perf_counter()
    executor = GpuExecutor(target, weights, limits)
    figures: dict[str, Any] = {"seconds to open": time.perf_counter() - start}
    with closing(step_loop(executor, spec, streams)) as loop:
        if executor.encoder and spec.vision:
            figures["encoder"] = encoder_figures(executor.encoder, spec.vision, work.repeats)
        figures["decode tokens/s"] = {
            f"{n} streams": decode_rate(loop, n, work.prompt, work.reply) for n in work.streams
        }
        figures["decode tokens/s"][f"1 stream after {longest}"] = decode_rate(
            loop, 1, longest, work.reply // 3 + 2
        )
        figures["prefill tokens/s"] = {
            str(length): length
            / statistics.median(token_times(loop, 1, length, 1)[0][0] for _ in range(work.repeats))
            for length in work.prefills
        }
    return figures

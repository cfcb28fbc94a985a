"""Measures what the engine in FOLDER spends outside its forward pass, and how its costs grow."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import click
import numpy as np

from mbuild_runtime import Engine, SamplingParams, _core
from mbuild_runtime.utils import host

WINDOW = 512
Work = Callable[[Engine, int], object]


def tokens(count: int) -> list[int]:
    return random.choices(range(100, 40000), k=count)


def share_beside_the_forward_pass(folder: str, streams: int, temperature: float) -> float:
    params = SamplingParams(max_tokens=48, temperature=temperature, top_p=0.9, ignore_eos=True)
    spans = []
    with Engine(folder) as engine:
        executor = engine._runner.loop._executor
        forward = executor.forward

        def timed(step: _core.Step, images: None = None) -> None:
            start = time.perf_counter()
            forward(step, images)
            spans.append((start, time.perf_counter()))

        executor.forward = timed  # type: ignore[method-assign, assignment]
        engine.generate(["Here is a story about a lighthouse keeper."] * streams, params)
    steps = pairwise(spans[4:])
    return statistics.median((after - end) / (after - start) for (start, end), (after, _) in steps)


def plan_and_commit_seconds(context: int, windows: list[int]) -> float:
    """Returns a mean, since one step in sixteen takes and publishes a page for each sequence."""
    pages = 256 * _core.pages_needed([0] * len(windows), context + 512)
    scheduler = _core.Scheduler(pages, windows, 2**22, 256, True)
    for request in range(256):
        scheduler.add(request, tokens(context + request % 16), context + 512)
    sampled = [[7]] * 256
    for steps in (32, 256):
        start = time.perf_counter()
        for _ in range(steps):
            scheduler.plan()
            scheduler.commit(sampled)
    return (time.perf_counter() - start) / steps


def attention_seconds(context: int, window: int) -> float:
    """Times one decode of one layer, with Ministral-8B's heads."""
    heads, kv_heads, dim, pages = 32, 8, 128, _core.pages_needed([0], context + 64)
    kernels, threads = _core.available_kernels()[0], host.usable_threads()
    core = _core.CpuExecutor(kernels, threads, pages, 1, kv_heads, dim, False, [window], 40000)
    for width in ((heads + 2 * kv_heads) * dim, dim, heads * dim):
        core.add_buffer(width, False)
    core.append("Yield", [0], [], {})
    shape = {"heads": heads, "kv_heads": kv_heads, "window": window, "group": 0, "slot": 0}
    scaling = {"query_scale_beta": 0, "query_scale_length": 1}
    core.append("PagedWindowAttention", [0, 1, 2], [], shape | scaling)
    scheduler, times = _core.Scheduler(pages, [window], 512, 1, False), []
    scheduler.add(0, tokens(context), context + 64)
    while (step := scheduler.plan()).requests:
        core.run(step)
        core.buffer(0)[:], core.buffer(1)[:] = np.random.rand(core.buffer(0).shape[1]), 0.7
        start = time.perf_counter()
        core.resume()
        times.append(time.perf_counter() - start)
        scheduler.commit([[7] * len(step.sample_rows)])
    return statistics.median(times[-60:])


def long_prompt(engine: Engine, size: int) -> None:
    engine.generate(tokens(size), SamplingParams(max_tokens=1))


def long_queue(engine: Engine, size: int) -> None:
    engine.generate([tokens(4) for _ in range(size)], SamplingParams(max_tokens=2))


def large_schema(engine: Engine, size: int) -> None:
    fields = {f"field_{n}": {"type": "string", "maxLength": 8 + n % 8} for n in range(size)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    engine.generate(tokens(4), SamplingParams(max_tokens=16, json_schema=schema))


def cost(folder: str, work: Work, size: int) -> tuple[float, int]:
    """Returns the seconds taken and the rise in peak memory."""

    def peak() -> int:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    with Engine(folder, max_num_seqs=32) as engine:
        work(engine, 1)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = peak(), time.perf_counter()
        work(engine, size)
        return time.perf_counter() - start, peak() - before


@click.command(help=__doc__)
@click.argument("folder")
def main(folder: str) -> None:
    for streams, temperature in ((1, 0), (16, 0), (1, 0.7), (16, 0.7)):
        share = share_beside_the_forward_pass(folder, streams, temperature)
        print(f"Beside the forward pass, {streams} at temperature {temperature}: {share:.1%}")
    for context, windows in ((512, [0]), (4096, [0]), (4096, [0, 32768, 32768, 32768])):
        seconds = statistics.median(plan_and_commit_seconds(context, windows) for _ in range(5))
        print(f"plan + commit, 256 of {context} tokens, windows {windows}: {seconds * 1e6:.0f} us")
    for context in (WINDOW, 4 * WINDOW, 16 * WINDOW):
        windowed, full = (attention_seconds(context, window) * 1e6 for window in (WINDOW, 0))
        print(f"Decode at {context}: {windowed:.0f} us in a window of {WINDOW}, {full:.0f} without")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for work, usual in ((long_prompt, 512), (long_queue, 64), (large_schema, 30)):
            for size in (usual, 10 * usual):
                seconds, memory = fresh.submit(cost, folder, work, size).result()
                print(f"{work.__name__} of {size}: {seconds:.2f} s, {memory / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()

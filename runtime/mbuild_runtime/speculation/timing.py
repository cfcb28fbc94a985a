"""Times a few steps of a model at start-up, before any request has a page of its KV cache."""

import math
import random
from time import perf_counter

from mbuild_runtime import _core
from mbuild_runtime.executors.interface import Executor, Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.protocol.sampling_params import SamplingParams

Timings = dict[int, float]
"""The seconds that a step takes, by its number of tokens, in increasing order."""

_MAX_RUNS = 5
_SECONDS_FOR_A_SIZE = 0.05
_SECONDS_FOR_ALL_SIZES = 0.5
_MIN_LARGEST_STEP = 16
_COMPUTE_BOUND_GROWTH = 1.75
"""A step is compute-bound once twice the tokens take this many times as long."""


def time_steps(executor: Executor, spec: DecoderSpec, limits: Limits) -> Timings:
    """Times steps of 1, 2, 4, ... tokens, until they are compute-bound or have taken long."""
    geometry = KvGeometry(spec)
    largest = min(
        limits.sequences, limits.context, executor.max_batch_tokens, executor.max_logit_rows
    )
    sizes = [2**n for n in range(largest.bit_length())]
    sizes = [size for size in sizes if geometry.max_pages(size) <= executor.pages]
    # The first step pays for the weights' page faults, and a larger one reaches more experts.
    _run(executor, _verifying_step(geometry, min(sizes[-1], _MIN_LARGEST_STEP), spec.vocab_size))
    timings: Timings = {}
    for size in sizes:
        timings[size] = _fastest_run(executor, _verifying_step(geometry, size, spec.vocab_size))
        if size >= _MIN_LARGEST_STEP and (
            timings[size] > _COMPUTE_BOUND_GROWTH * timings[size // 2]
            or sum(timings.values()) > _SECONDS_FOR_ALL_SIZES
        ):
            break
    return _without_delays(timings)


def _fastest_run(executor: Executor, step: _core.Step) -> float:
    """Repeats only a short step, so that a large model on a CPU starts in a few steps' time."""
    if executor.runs_ahead:  # a GPU captures a graph in each size's first run
        _run(executor, step)
    runs: list[float] = []
    while len(runs) < _MAX_RUNS and sum(runs) < _SECONDS_FOR_A_SIZE:
        runs.append(_run(executor, step))
    return min(runs)


def _run(executor: Executor, step: _core.Step) -> float:
    sampler = executor.sampler([], SamplingParams(temperature=0))
    start = perf_counter()
    executor.forward(step, None)
    executor.sample([sampler], [None], [0])
    executor.collect()
    return perf_counter() - start


def _verifying_step(geometry: KvGeometry, size: int, vocabulary: int) -> _core.Step:
    """Plans a token and its draft tokens with a scheduler of its own, so that nothing is cached."""
    # The tokens differ, so that they go to different experts, as those of a text do.
    first, *draft = random.Random(0).choices(range(vocabulary), k=size)
    scheduler = _core.Scheduler(geometry.max_pages(size), geometry.windows, size, 1, False)
    scheduler.add(0, [first], size + 1)
    scheduler.propose(0, draft)
    return scheduler.plan()


def _without_delays(timings: Timings) -> Timings:
    """Lowers each time that something else must have lengthened.

    A step takes no longer than a larger one, or than several smaller ones of as many tokens.
    """
    return {
        size: min(seconds * math.ceil(size / other) for other, seconds in timings.items())
        for size in timings
    }

"""Runs one prompt through an engine's own program, and keeps what passes between its layers."""

from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from mbuild.trace import hidden_name
from mbuild_runtime import _core, host
from mbuild_runtime.errors import InputError, require_integer
from mbuild_runtime.executors import cpu
from mbuild_runtime.executors.choose import choose_gpu, open_executor
from mbuild_runtime.executors.gpu.buckets import MAX_ROWS
from mbuild_runtime.executors.gpu.cuda import Gpu
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.executor import open_gpu_executor
from mbuild_runtime.executors.interface import Floats, Limits, Patches
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.program import Instruction, Program
from mbuild_runtime.kv_cache import KvGeometry


@dataclass(frozen=True)
class Activations:
    hidden: list[Floats]
    """What enters each layer, then what leaves the last."""
    result: Floats
    w8a8: bool = False
    """FP8 layers had their inputs rounded to FP8 too."""


def run_engine(
    engine: EngineFolder,
    tokens: list[int],
    images: Floats | None,
    samples: int,
    executor: str | None,
) -> Activations:
    """The logits are those of the last `samples` tokens."""
    _refuse_plans(executor)
    geometry = KvGeometry(engine.spec)
    pages = geometry.most_pages(len(tokens))
    # Offered as a draft, the prompt's tail gets logits for each of its rows.
    scheduler = _core.Scheduler(pages, geometry.windows, len(tokens), 1, False)
    known = len(tokens) - samples + 1
    scheduler.add(0, tokens[:known], len(tokens) + 1)
    scheduler.propose(0, tokens[known:])
    if found := choose_gpu(engine, None, executor):
        return _on_gpu(engine, *found, scheduler.plan(), images, pages * geometry.page_bytes)
    return _on_cpu(engine, cpu.choose_kernels(executor), scheduler.plan(), images, pages)


def run_encoder(engine: EngineFolder, patches: Patches, executor: str | None) -> Activations:
    assert engine.spec.vision is not None
    _refuse_plans(executor)
    names = [hidden_name(layer) for layer in range(engine.spec.vision.layers + 1)]
    rows = defaultdict(list)

    def tap(name: str, values: Floats) -> None:
        if name in names:
            rows[name].append(values.copy())

    limits = Limits(context=2, sequences=1, step_rows=1, kv_cache_bytes=None)
    with closing(open_executor(engine, limits, executor=executor)) as opened:
        assert opened.encoder is not None
        embeddings = to_the_end(opened.encoder.encode(patches, tap))
    return Activations([np.concatenate(rows[name]) for name in names], embeddings)


def to_the_end(slices: Generator[int, None, Floats]) -> Floats:
    while True:
        try:
            next(slices)
        except StopIteration as end:
            return cast(Floats, end.value)


def _refuse_plans(executor: str | None) -> None:
    if executor == "tensorrt":
        raise InputError("a plan hides its layers: verify its kernels with --executor direct")


def _taps(engine: EngineFolder, instruction: Instruction) -> list[int]:
    """The buffers in which the instruction leaves the residual stream between two layers."""
    names = {hidden_name(layer) for layer in range(len(engine.spec.layers) + 1)}
    return [buffer for name, buffer in instruction.written() if name in names]


def _on_cpu(
    engine: EngineFolder, kernels: str, step: _core.Step, images: Floats | None, pages: int
) -> Activations:
    program = Program.read(engine.target(cpu.TARGET, cpu.TARGET_VERSION))
    tapped = []
    for instruction in program.instructions:
        tapped.append(instruction)
        tapped += [Instruction("Yield", [b], [], {}, []) for b in _taps(engine, instruction)]
    executor = cpu.CpuExecutor(
        engine.spec,
        replace(program, instructions=tapped),
        engine.weights().map(),
        kernels=kernels,
        threads=host.usable_threads(),
        pages=pages,
        step_rows=len(step.tokens),
    )
    hidden = []
    buffer = executor.forward(step, images)
    while buffer is not None:
        hidden.append(executor.core.buffer(buffer).copy())
        buffer = executor.core.resume()
    return Activations(hidden, executor.core.buffer(program.result).copy())


def _on_gpu(
    engine: EngineFolder,
    gpu: Gpu,
    target: str,
    step: _core.Step,
    images: Floats | None,
    cache_bytes: int,
) -> Activations:
    rows, samples = (
        require_integer("--tokens", len(step.tokens), 1, MAX_ROWS),
        len(step.sample_rows),
    )
    limits = Limits(context=rows, sequences=samples, step_rows=rows, kv_cache_bytes=cache_bytes)
    with closing(open_gpu_executor(engine, gpu, target, limits, tensorrt=False)) as executor:
        assert isinstance(executor.model, DirectForward)
        read, launches = executor.device.read, executor.model.list
        bucket = executor.upload(step, images)
        hidden, program = [], launches.program
        for [instruction] in executor.model.in_slices(bucket):
            hidden += [read(launches.buffer(b, bucket))[:rows] for b in _taps(engine, instruction)]
        logits = read(launches.buffer(program.result, bucket))[:samples]
    return Activations(hidden, logits, any(b.dtype == "F8_E4M3" for b in program.buffers))

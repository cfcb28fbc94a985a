"""Runs one prompt through an engine's own program, and keeps what passes between its layers."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mbuild.trace import hidden_name
from mbuild_plugins.gpu.launch import Array
from mbuild_runtime import _core, host
from mbuild_runtime.errors import InputError, require_integer
from mbuild_runtime.executors import cpu
from mbuild_runtime.executors.choose import choose_gpu
from mbuild_runtime.executors.gpu.buckets import MAX_ROWS
from mbuild_runtime.executors.gpu.cuda import Gpu
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.executor import open_gpu_executor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.program import Instruction, Program
from mbuild_runtime.kv_cache import KvGeometry

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Activations:
    hidden: list[Floats]
    """What enters each layer, then what leaves the last."""
    logits: Floats
    w8a8: bool = False
    """FP8 layers had their inputs rounded to FP8 too."""


def run_engine(
    engine: EngineFolder, tokens: list[int], samples: int, executor: str | None
) -> Activations:
    """The logits are those of the last `samples` tokens."""
    if executor == "tensorrt":
        raise InputError("a plan hides its layers: verify its kernels with --executor direct")
    geometry = KvGeometry(engine.spec)
    pages = geometry.most_pages(len(tokens))
    # Offered as a draft, the prompt's tail gets logits for each of its rows.
    scheduler = _core.Scheduler(pages, geometry.windows, len(tokens), 1, False)
    known = len(tokens) - samples + 1
    scheduler.add(0, tokens[:known], len(tokens) + 1)
    scheduler.propose(0, tokens[known:])
    if found := choose_gpu(engine, None, executor):
        return _on_gpu(engine, *found, scheduler.plan(), pages * geometry.page_bytes)
    return _on_cpu(engine, cpu.choose_kernels(executor), scheduler.plan(), pages)


def _taps(engine: EngineFolder, instruction: Instruction) -> list[int]:
    """The buffers in which the instruction leaves the residual stream between two layers."""
    names = {hidden_name(layer) for layer in range(len(engine.spec.layers) + 1)}
    written = instruction.buffers[-len(instruction.outputs) :]
    return [b for name, b in zip(instruction.outputs, written, strict=True) if name in names]


def _on_cpu(engine: EngineFolder, kernels: str, step: _core.Step, pages: int) -> Activations:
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
    ).core
    hidden = []
    buffer = executor.run(step)
    while buffer is not None:
        hidden.append(executor.buffer(buffer).copy())
        buffer = executor.resume()
    return Activations(hidden, executor.buffer(program.logits).copy())


def _on_gpu(
    engine: EngineFolder, gpu: Gpu, target: str, step: _core.Step, cache_bytes: int
) -> Activations:
    rows, samples = (
        require_integer("--tokens", len(step.tokens), 1, MAX_ROWS),
        len(step.sample_rows),
    )
    limits = Limits(context=rows, sequences=samples, step_rows=rows, kv_cache_bytes=cache_bytes)
    with closing(open_gpu_executor(engine, gpu, target, limits, tensorrt=False)) as executor:
        assert isinstance(executor.model, DirectForward)
        device, launches, bucket = executor.device, executor.model.list, executor.upload(step)

        def read(array: Array) -> Floats:
            device.download(values := np.empty(array.shape, np.float32), array.address)
            device.wait()
            return values

        hidden, program = [], launches.program
        for instruction in program.instructions:
            for launch in launches.launches(instruction, bucket):
                device.launch(launch)
            hidden += [read(launches.buffer(b, bucket))[:rows] for b in _taps(engine, instruction)]
        logits = read(launches.buffer(program.logits, bucket))[:samples]
    return Activations(hidden, logits, any(b.dtype == "F8_E4M3" for b in program.buffers))

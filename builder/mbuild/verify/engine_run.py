"""Runs one prompt through an engine's kernels, and keeps what passes between its layers."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import onnx_ir as ir
import torch

from mbuild.graph.lowering import lower
from mbuild.graph.trace import hidden_name
from mbuild.models.declared import declared_gemms
from mbuild_plugins.gpu.launch import Array
from mbuild_plugins.schemas import ALL_GATHER, ALL_REDUCE, EXPERTS
from mbuild_plugins.weight_formats.grouped import GroupedFormat
from mbuild_runtime import _core
from mbuild_runtime.errors import InputError, require_integer
from mbuild_runtime.executors.choose import choose_gpu, open_executor
from mbuild_runtime.executors.cpu import executor as cpu
from mbuild_runtime.executors.gpu.buckets import MAX_BATCH_TOKENS
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.executor import GpuExecutor
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.engine_folder import EngineFolder
from mbuild_runtime.format.manifest import DECODER
from mbuild_runtime.format.program import Instruction
from mbuild_runtime.format.spec import DecoderSpec
from mbuild_runtime.images.patches import Patches
from mbuild_runtime.utils import host
from mbuild_runtime.utils.arrays import Floats


@dataclass(frozen=True)
class Activations:
    hidden: list[Floats]
    """The residual stream as it enters each layer, and then as it leaves the last."""
    result: Floats
    w8a8: bool = False
    """Whether the FP8 layers had their inputs quantized too."""
    int8_blocks: dict[str, int] = field(default_factory=dict)
    """For each module whose input was rounded to int8, how many values shared a scale."""
    router_logits: dict[int, Floats] = field(default_factory=dict)
    """The logits of each layer that has experts, by its number."""


_Rank = Generator[Floats, None, Activations]
"""One rank's run. It yields each array that must be summed over the ranks, in place."""


def run_engine(
    engine: EngineFolder,
    tokens: list[int],
    images: Floats | None,
    samples: int,
    executor: str | None,
) -> Activations:
    """Runs the prompt. The result is the logits of its last `samples` tokens."""
    _refuse_plans(executor)
    geometry = KvGeometry(engine.spec)
    pages = geometry.max_pages(len(tokens))
    # The prompt's tail is given as draft tokens, so that each of those gets logits.
    scheduler = _core.Scheduler(pages, geometry.windows, len(tokens), 1, False)
    known = len(tokens) - samples + 1
    scheduler.add(0, tokens[:known], len(tokens) + 1)
    scheduler.propose(0, tokens[known:])
    step, ranks = scheduler.plan(), range(engine.spec.tp)
    if choose_gpu(engine, None, executor):
        return _in_lockstep(
            [_on_gpu(engine, r, step, images, pages * geometry.page_bytes) for r in ranks]
        )
    kernels = cpu.choose_kernels(executor)
    return _in_lockstep([_on_cpu(engine, r, kernels, step, images, pages) for r in ranks])


def _in_lockstep(ranks: list[_Rank]) -> Activations:
    """Runs all of the ranks in this process, and does their all-reduces."""
    with ExitStack() as stack:
        for rank in ranks:
            stack.callback(rank.close)
        try:
            while True:
                parts = [next(rank) for rank in ranks]
                total = sum(parts)
                for part in parts:
                    part[:] = total
        except StopIteration as end:
            return cast(Activations, end.value)


def run_encoder(engine: EngineFolder, patches: Patches, executor: str | None) -> Activations:
    assert engine.spec.vision is not None
    _refuse_plans(executor)
    names = [hidden_name(layer) for layer in range(engine.spec.vision.layers + 1)]
    rows = defaultdict(list)

    def tap(name: str, values: Floats) -> None:
        if name in names:
            rows[name].append(values.copy())

    limits = Limits(context=2, sequences=1, max_batch_tokens=1, kv_cache_bytes=None)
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
        raise InputError("verify cannot see a TensorRT plan's layers: use --executor direct")


def _taps(engine: EngineFolder, instruction: Instruction) -> list[int]:
    """Returns the buffers of the residual stream between layers, or of a router's logits."""
    if instruction.op in EXPERTS:
        return [instruction.buffers[1]]
    names = {hidden_name(layer) for layer in range(len(engine.spec.layers) + 1)}
    return [buffer for name, buffer in instruction.written() if name in names]


def _from_taps(spec: DecoderSpec, tapped: list[Floats], logits: Floats) -> Activations:
    """A router's logits come after their layer's input, and before its output."""
    hidden, router_logits, rest = tapped[:1], {}, iter(tapped[1:])
    for n, layer in enumerate(spec.layers if tapped else ()):
        if layer.experts_down:
            router_logits[n] = next(rest)
        hidden.append(next(rest))
    return Activations(hidden, logits, router_logits=router_logits)


def _on_cpu(
    engine: EngineFolder,
    rank: int,
    kernels: str,
    step: _core.Step,
    images: Floats | None,
    pages: int,
) -> _Rank:
    engine.target(cpu.TARGET, cpu.TARGET_VERSION)  # checks the target's files
    # The target's own program leaves out the last layer's other tokens, which are compared here.
    program = lower(ir.load(engine.path / f"{DECODER}.onnx").graph)
    tapped = []
    for instruction in program.instructions:
        tapped.append(instruction)
        tapped += [Instruction("Yield", [b], [], {}, []) for b in _taps(engine, instruction)]
    executor = cpu.CpuExecutor(
        engine.spec,
        replace(program, instructions=tapped),
        engine.weights(rank),
        kernels=kernels,
        threads=host.usable_threads(),
        pages=pages,
        max_batch_tokens=len(step.tokens),
    )
    taps, stops = [], (i.op for i in tapped if i.op in ("Yield", ALL_REDUCE.name))
    for values, op in zip(executor.forward_in_parts(step, images), stops, strict=True):
        if op == ALL_REDUCE.name:
            yield values
        elif rank == 0:
            taps.append(values.copy())
    logits = executor.output("logits").copy()
    return replace(_from_taps(engine.spec, taps, logits), int8_blocks=_int8_blocks(engine.spec))


def _int8_blocks(spec: DecoderSpec) -> dict[str, int]:
    """Mirrors the CPU's integer GEMM, in plugins/csrc/ops/integer."""
    return {
        module: 16 if gemm.format.group_size == 16 else 32
        for module, _, gemm in declared_gemms(spec)
        if isinstance(gemm.format, GroupedFormat) and gemm.format.codes != "fp8"
    }


def _on_gpu(
    engine: EngineFolder, rank: int, step: _core.Step, images: Floats | None, cache_bytes: int
) -> _Rank:
    rows, samples = (
        require_integer("--tokens", len(step.tokens), 1, MAX_BATCH_TOKENS),
        len(step.sample_rows),
    )
    limits = Limits(
        context=rows, sequences=samples, max_batch_tokens=rows, kv_cache_bytes=cache_bytes
    )
    with closing(open_executor(engine, limits, device=f"cuda:{rank}", rank=rank)) as executor:
        assert isinstance(executor, GpuExecutor)
        assert isinstance(executor.model, DirectForward)
        if not executor.pages:
            executor.allocate_pool()
        device, model, bucket = executor.device, executor.model, executor.upload(step, images)
        taps, program = [], model.program
        for [instruction] in model.in_slices(bucket):
            arrays = [model.buffer(number, bucket) for number in instruction.buffers]
            if instruction.op == ALL_REDUCE.name:
                yield from _summed_on_the_host(device, arrays[0])
            elif instruction.op == ALL_GATHER.name:
                shards = np.zeros((engine.spec.tp, *arrays[0].shape), np.float32)
                shards[rank] = device.read(arrays[0])
                yield shards
                device.enter()
                device.upload(arrays[1].address, shards)
            taps += [
                device.read(model.buffer(b, bucket))[:rows] for b in _taps(engine, instruction)
            ]
        logits = device.read(model.buffer(program.result, bucket))[:samples]
    w8a8 = any(buffer.dtype == "F8_E4M3" for buffer in program.buffers)
    return replace(_from_taps(engine.spec, taps, logits), w8a8=w8a8)


def _summed_on_the_host(device: Device, part: Array) -> Iterator[Floats]:
    """Yields a GPU's BF16 array, and writes back what the caller has made of it."""
    device.download(bits := np.empty(part.shape, np.int16), part.address)
    device.wait()
    values = torch.from_numpy(bits).view(torch.bfloat16).float()
    yield values.numpy()
    device.enter()
    device.upload(part.address, values.bfloat16().view(torch.int16).numpy())

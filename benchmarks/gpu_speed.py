"""Kernel and whole-model speed on a GPU, for an engine compiled with --no-weights."""

import math
import queue
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mbuild.weights import stored_types
from mbuild_plugins.gpu.launch import Launch
from mbuild_runtime import SamplingParams, _core
from mbuild_runtime.executors.gpu.buckets import Bucket
from mbuild_runtime.executors.gpu.cuda import Device, Gpu
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.executor import GpuExecutor
from mbuild_runtime.executors.interface import Encoder, Limits
from mbuild_runtime.folder.program import Instruction
from mbuild_runtime.folder.spec import DecoderSpec, VisionSpec
from mbuild_runtime.folder.tensor_file import TensorType
from mbuild_runtime.images.patches import cut_into_patches, pack
from mbuild_runtime.kv_cache import KvGeometry
from mbuild_runtime.loop import StepLoop
from mbuild_runtime.request import Event, Job, Request, is_last

Figures = dict[str, Any]
REPEATS = 5


def random_weights(types: dict[str, TensorType]) -> dict[str, NDArray[np.uint8]]:
    """Views of one buffer for each type. Zeros would draw less power, and so run faster."""
    pools = {}
    for dtype, values in {
        "F8_E4M3": (torch.randn(2**20) * 64).clamp(-448, 448).to(torch.float8_e4m3fn),
        "BF16": (torch.randn(2**20) * 0.02).bfloat16(),
        "F32": torch.full((2**20,), 0.01),
    }.items():
        size = max((kind.nbytes for kind in types.values() if kind.dtype == dtype), default=0)
        pools[dtype] = np.resize(values.view(torch.uint8).numpy(), size)
    return {name: pools[kind.dtype][: kind.nbytes] for name, kind in types.items()}


def median_seconds(run: Callable[[], object], wait: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def our_seconds(device: Device, nodes: list[list[Launch]]) -> float:
    """For one node. The graph runs that node of every layer, so no weight stays in L2."""

    def enqueue() -> None:
        for launches in nodes:
            for launch in launches:
                device.launch(launch)

    return median_seconds(device.capture(enqueue), device.wait) / len(nodes)


def torch_seconds(make_call: Callable[[], Callable[[], object]]) -> float | None:
    """Over several copies of the operands, for the same reason. None if torch has no CUDA."""
    if not torch.cuda.is_available():
        return None
    calls = [make_call() for _ in range(8)]
    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    return median_seconds(graph.replay, torch.cuda.synchronize) / len(calls)


def torch_gemm(rows: int, outputs: int, inputs: int, fp8: bool) -> Callable[[], object]:
    x, weight = (torch.randn(size, inputs, device="cuda") for size in (rows, outputs))
    x, weight = (t.to(torch.float8_e4m3fn if fp8 else torch.bfloat16) for t in (x, weight))
    scales = torch.ones(rows, 1, device="cuda"), torch.ones(1, outputs, device="cuda")
    if fp8:
        return lambda: torch._scaled_mm(x, weight.T, *scales, out_dtype=torch.bfloat16)
    return lambda: x @ weight.T


def torch_attention(spec: DecoderSpec, batch: int, rows: int, keys: int) -> Callable[[], object]:
    q, k, v = (
        torch.randn(batch, heads, length, spec.head_dim, device="cuda", dtype=torch.bfloat16)
        for heads, length in ((spec.heads, rows), (spec.kv_heads, keys), (spec.kv_heads, keys))
    )
    attend = torch.nn.functional.scaled_dot_product_attention
    return lambda: attend(q, k, v, is_causal=rows > 1, enable_gqa=True)


def row(name: str, size: int, flops: int, ours: float, theirs: float | None) -> Figures:
    rates = {"GB/s": size / ours / 1e9, "TFLOP/s": flops / ours / 1e12}
    return {"kernel": name, **rates, "speed beside torch": theirs and theirs / ours}


def kernel_figures(
    executor: GpuExecutor, spec: DecoderSpec, batch: int, length: int, decode: bool
) -> Iterator[Figures]:
    """In a step that prefills `length` tokens of each sequence, or decodes the token after them."""
    scheduler = _core.Scheduler(executor.pages, spec.groups.windows, length, batch, False)
    for request in range(batch):
        scheduler.add(request, [5] * length, 2 * length)
    while True:
        executor.forward(step := scheduler.plan())
        executor.device.wait()
        if not decode or len(step.tokens) == len(step.requests) == batch:
            break
        scheduler.commit([[5] * n for n in np.diff(step.sample_offsets)])

    assert isinstance(executor.model, DirectForward)
    listed, rows = executor.model.list, len(step.tokens)
    bucket, program = Bucket.of(rows, batch, batch), listed.program
    kinds: dict[tuple[Any, ...], list[Instruction]] = {}
    for instruction in program.instructions:
        widths = (program.buffers[number].width for number in instruction.buffers)
        kinds.setdefault((instruction.op, *widths), []).append(instruction)

    for (op, *_), nodes in kinds.items():
        ours = our_seconds(executor.device, [listed.launches(node, bucket) for node in nodes])
        arrays = [listed.buffer(number, bucket) for number in nodes[0].buffers]
        size, flops, theirs = sum(array.nbytes for array in arrays), 0, None
        if op.endswith("Gemm"):
            weight = program.weights[nodes[0].weights[0]]
            shape = (arrays[0].shape[0], weight.shape[0], weight.shape[1])
            size, flops = size + weight.nbytes, 2 * math.prod(shape)
            theirs = torch_seconds(partial(torch_gemm, *shape, op == "W8A8Gemm"))
            op += f" {list(shape)}"
        elif op == "PagedWindowAttention":
            size += batch * length * spec.kv_heads * spec.head_dim * 4
            flops = 4 * (sum(step.positions) + rows) * spec.heads * spec.head_dim
            theirs = torch_seconds(partial(torch_attention, spec, batch, rows // batch, length))
        phase = f"decode {batch}" if decode else "prefill"
        yield row(f"{phase} x {length}: {op}", size, flops, ours, theirs)


def encoder_figures(encoder: Encoder, vision: VisionSpec) -> Figures:
    """On the largest image, with the copies to and from the GPU."""
    side = math.isqrt(vision.most_cells) * vision.patch_size * vision.merge_size
    image = np.random.default_rng(0).standard_normal((3, side, side), np.float32)
    patches = pack([cut_into_patches(image, vision)])
    seconds = median_seconds(lambda: sum(encoder.encode(patches)), lambda: None)
    rate = sum(encoder.encode(patches)) / seconds / 1e12
    return {"patches": len(patches.pixels), "seconds": seconds, "TFLOP/s": rate}


def tokens_per_second(loop: StepLoop, streams: int, tokens: int) -> float:
    def generate() -> None:
        ends: queue.SimpleQueue[Event] = queue.SimpleQueue()

        def listen(event: Event) -> None:
            if is_last(event):
                ends.put(event)

        job = Job([5], SamplingParams(temperature=0), tokens, frozenset())
        loop.submit([Request(job, None, listen) for _ in range(streams)])
        for _ in range(streams):
            if isinstance(end := ends.get(), Exception):
                raise end

    return streams * tokens / median_seconds(generate, lambda: None)


def measure(
    gpu: Gpu, spec: DecoderSpec, target: Path, *, batch: int = 16, length: int = 2048
) -> Figures:
    # The pool is sized for the benchmark, which leaves memory for torch's operands.
    cache = KvGeometry(spec).bytes_for(2 * length) * batch
    limits = Limits(context=2 * length, sequences=batch, step_rows=length, kv_cache_bytes=cache)
    with closing(
        GpuExecutor(gpu, spec, target, random_weights(stored_types(spec)), limits)
    ) as executor:
        steps = [(1, length, False), (1, length, True), (batch, length, True)]
        kernels = [row for step in steps for row in kernel_figures(executor, spec, *step)]
        encoder = (
            executor.encoder and spec.vision and encoder_figures(executor.encoder, spec.vision)
        )
        scheduler = _core.Scheduler(executor.pages, spec.groups.windows, length, batch, False)
        with closing(StepLoop(scheduler, executor)) as loop:
            rates = {f"{n} streams": tokens_per_second(loop, n, length // 16) for n in (1, batch)}
    return {"kernels": kernels, "encoder": encoder, "tokens/s": rates}

"""Runs steps on a GPU: upload the inputs, replay the bucket's graph, sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import Array, Setup
from mbuild_plugins.gpu.launchers.sampling import fill_in_tokens
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime import _core
from mbuild_runtime.errors import MbuildError, require_integer
from mbuild_runtime.executors.gpu.buckets import MAX_ROWS, MAX_SEQUENCES, Bucket, Layout
from mbuild_runtime.executors.gpu.cuda import Device, Gpu
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.encoder import GpuEncoder
from mbuild_runtime.executors.gpu.forward import Forward
from mbuild_runtime.executors.gpu.sampler import Drawn, GpuSampler, History
from mbuild_runtime.executors.gpu.step_inputs import StepInputs
from mbuild_runtime.executors.gpu.tensorrt import TensorRtForward, import_plan_library
from mbuild_runtime.executors.gpu.weights import upload_weights
from mbuild_runtime.executors.interface import Floats, Limits, Mask
from mbuild_runtime.folder.cubins import GPU_TARGET_VERSION, read_cubins
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.manifest import DECODER, ENCODER
from mbuild_runtime.folder.program import Program
from mbuild_runtime.folder.spec import DecoderSpec
from mbuild_runtime.kv_cache import KvGeometry
from mbuild_runtime.sampling import SamplingParams

RESERVE_BYTES = 2**30
"""Left free beside the pool, for graphs and sampling buffers, which are made as they are needed."""


def setup_for(spec: DecoderSpec, target: str) -> Setup:
    cache = "F8_E4M3" if spec.kv_dtype == "fp8" else "BF16"
    return Setup(SKUS[target], cache, spec.groups.layers_per_group)


def open_gpu_executor(
    folder: EngineFolder, gpu: Gpu, target: str, limits: Limits, *, tensorrt: bool, rank: int = 0
) -> "GpuExecutor":
    files = folder.target(target, GPU_TARGET_VERSION)
    trt = import_plan_library(folder, target) if tensorrt else None
    return GpuExecutor(gpu, folder.spec, files, folder.weights(rank), limits, trt, rank)


class GpuExecutor:
    runs_ahead = True
    free_rows = 128  # from the SKUs' stated arithmetic and bandwidth, which give 100 to 300

    def __init__(
        self,
        gpu: Gpu,
        spec: DecoderSpec,
        target: Path,
        weights: Mapping[str, NDArray[np.uint8]],
        limits: Limits,
        trt: Any = None,
        rank: int = 0,
    ) -> None:
        """Given a TensorRT module, it runs the target's plans."""
        require_integer("on a GPU, max_num_seqs", limits.sequences, 1, MAX_SEQUENCES)
        self.step_rows = min(limits.step_rows, MAX_ROWS)
        self._vocabulary, self._setup = spec.vocab_size, setup_for(spec, target.name)
        self._graphs: dict[Bucket, Callable[[], None]] = {}
        self._parts: dict[Bucket, list[tuple[Callable[[], None], Array | None]]] = {}
        largest = Bucket.largest(self.step_rows, limits.sequences)
        geometry = KvGeometry(spec)
        listed = geometry.most_pages(limits.context) * largest.sequences

        self.device = device = Device(gpu)
        self._opened: list[Forward] = []

        def open_forward(graph: str, layout: Layout) -> tuple[Program, Forward]:
            program = Program.read(target, graph)
            arrays = upload_weights(device, self._setup, program, weights)
            kind = partial(TensorRtForward, trt, target / f"{graph}.plan") if trt else DirectForward
            self._opened.append(kind(device, self._setup, program, arrays, layout))
            return program, self._opened[-1]

        try:
            device.load(read_cubins(target))
            self._inputs = StepInputs(device, largest, len(geometry.windows), listed)
            self._sampler = GpuSampler(device, self._setup, largest.sequences, spec.vocab_size)
            _, self.model = open_forward(DECODER, self._inputs.layout)
            self.encoder = None
            if spec.vision and rank == 0:
                self.encoder = GpuEncoder(device, spec.vision, partial(open_forward, ENCODER))
            self.pages = geometry.pages(limits, device.free_bytes() - RESERVE_BYTES)
            self._pool = device.allocate(self.pages * geometry.page_bytes, "the KV cache")
        except BaseException:
            self.close()
            raise

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> History:
        return History(prompt, params, self._vocabulary)

    def upload(self, step: _core.Step, images: Floats | None = None) -> Bucket:
        tokens = step.tokens
        if max(tokens) >= self._vocabulary and any(
            self._vocabulary <= t < _core.IMAGE_TOKEN for t in tokens
        ):
            raise MbuildError("a token is outside the vocabulary")
        bucket = Bucket.of(len(tokens), len(step.requests), len(step.sample_rows))
        self.device.enter()
        self._inputs.upload(step, bucket, self._pool)
        if images is not None:
            self.device.upload(self.model.inputs["image_embeddings"], images)
        if min(tokens) < 0:
            on_device = self._inputs.layout.arrays(bucket)["tokens"]
            self.device.launch(fill_in_tokens(self._setup, on_device, self._sampler.tokens))
        return bucket

    def forward(self, step: _core.Step, images: Floats | None = None) -> None:
        bucket = self.upload(step, images)
        if bucket not in self._graphs:
            if self.model.warms_up:
                self.model.enqueue(bucket)  # running a step twice writes the same cache twice
            self._graphs[bucket] = self.device.capture(partial(self.model.enqueue, bucket))
        self._graphs[bucket]()

    def forward_in_parts(self, step: _core.Step, images: Floats | None) -> Iterator[Array]:
        """Each part is a graph of its own, so that NCCL is never captured."""
        assert isinstance(self.model, DirectForward)
        bucket = self.upload(step, images)
        if bucket not in self._parts:
            parts = self.model.between_sums(bucket)
            self._parts[bucket] = [(self.device.capture(run), array) for run, array in parts]
        for replay, partial_sum in self._parts[bucket]:
            if partial_sum or step.sample_rows:  # the last part is the head
                replay()
            if partial_sum:
                yield partial_sum

    def sample(
        self, samplers: Sequence[History], masks: Sequence[Mask], rows: Sequence[int] | None = None
    ) -> None:
        self._sampler.start(self.model.result, samplers, masks, rows)

    def collect(self) -> list[Drawn]:
        return self._sampler.collect()

    def close(self) -> None:
        try:
            while self._opened:
                self._opened.pop().close()
        finally:
            self.device.close()

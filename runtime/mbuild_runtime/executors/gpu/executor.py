"""Runs steps on a GPU: upload the inputs, replay the bucket's graph, sample."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import Array, Setup
from mbuild_plugins.gpu.launchers.sampling import fill_in_tokens
from mbuild_plugins.gpu.skus import SKUS
from mbuild_runtime import _core
from mbuild_runtime.errors import MbuildError, require_integer
from mbuild_runtime.executors.gpu.buckets import MAX_ROWS, MAX_SEQUENCES, Bucket
from mbuild_runtime.executors.gpu.cuda import Device, Gpu
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.sampler import Drawn, GpuSampler, History
from mbuild_runtime.executors.gpu.step_inputs import StepInputs, StepLayout
from mbuild_runtime.executors.gpu.tensorrt import TensorRtForward, import_plan_library
from mbuild_runtime.executors.gpu.weights import upload_weights
from mbuild_runtime.executors.interface import Limits, Mask
from mbuild_runtime.folder.cubins import GPU_TARGET_VERSION, PLAN, read_cubins
from mbuild_runtime.folder.engine_folder import EngineFolder
from mbuild_runtime.folder.program import Program
from mbuild_runtime.folder.spec import DecoderSpec
from mbuild_runtime.kv_cache import KvGeometry
from mbuild_runtime.sampling import SamplingParams

RESERVE_BYTES = 2**30
"""Left free beside the pool, for graphs and sampling buffers, which are made as they are needed."""


class Forward(Protocol):
    logits: int
    warms_up: bool
    """It must run a shape once before that can be captured."""

    def enqueue(self, bucket: Bucket) -> None: ...

    def close(self) -> None: ...


OpenForward = Callable[[Device, Setup, Program, Mapping[str, Array], StepLayout, Bucket], Forward]


def setup_for(spec: DecoderSpec, target: str) -> Setup:
    cache = "F8_E4M3" if spec.kv_dtype == "fp8" else "BF16"
    return Setup(SKUS[target], cache, spec.groups.layers_per_group)


def open_gpu_executor(
    folder: EngineFolder, gpu: Gpu, target: str, limits: Limits, *, tensorrt: bool
) -> "GpuExecutor":
    files = folder.target(target, GPU_TARGET_VERSION)
    forward: OpenForward = DirectForward
    if tensorrt:
        forward = partial(TensorRtForward, import_plan_library(folder, target), files / PLAN)
    return GpuExecutor(gpu, folder.spec, files, folder.weights().map(), limits, forward)


class GpuExecutor:
    runs_ahead = True

    def __init__(
        self,
        gpu: Gpu,
        spec: DecoderSpec,
        target: Path,
        weights: Mapping[str, NDArray[np.uint8]],
        limits: Limits,
        open_forward: OpenForward = DirectForward,
    ) -> None:
        require_integer("on a GPU, max_num_seqs", limits.sequences, 1, MAX_SEQUENCES)
        self.step_rows = min(limits.step_rows, MAX_ROWS)
        self._vocabulary, self._setup = spec.vocab_size, setup_for(spec, target.name)
        self._graphs: dict[Bucket, Callable[[], None]] = {}
        largest = Bucket.largest(self.step_rows, limits.sequences)
        geometry, program = KvGeometry(spec), Program.read(target)
        listed = geometry.most_pages(limits.context) * largest.sequences

        self.device = device = Device(gpu)
        try:
            device.load(read_cubins(target))
            arrays = upload_weights(device, self._setup, program, weights)
            self._inputs = StepInputs(device, largest, len(geometry.windows), listed)
            self._sampler = GpuSampler(device, self._setup, largest.sequences, spec.vocab_size)
            layout = self._inputs.layout
            self.model = open_forward(device, self._setup, program, arrays, layout, largest)
            self.pages = geometry.pages(limits, device.free_bytes() - RESERVE_BYTES)
            self._pool = device.allocate(self.pages * geometry.page_bytes, "the KV cache")
        except BaseException:
            self.close()
            raise

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> History:
        return History(prompt, params, self._vocabulary)

    def upload(self, step: _core.Step) -> Bucket:
        tokens = step.tokens
        if max(tokens) >= self._vocabulary:
            raise MbuildError("a token is outside the vocabulary")
        bucket = Bucket.of(len(tokens), len(step.requests), len(step.sample_rows))
        self.device.enter()
        self._inputs.upload(step, bucket, self._pool)
        if min(tokens) < 0:
            on_device = self._inputs.layout.arrays(bucket)["tokens"]
            self.device.launch(fill_in_tokens(self._setup, on_device, self._sampler.tokens))
        return bucket

    def forward(self, step: _core.Step) -> None:
        bucket = self.upload(step)
        if bucket not in self._graphs:
            if self.model.warms_up:
                self.model.enqueue(bucket)  # running a step twice writes the same cache twice
            self._graphs[bucket] = self.device.capture(partial(self.model.enqueue, bucket))
        self._graphs[bucket]()

    def sample(self, samplers: Sequence[History], masks: Sequence[Mask]) -> None:
        self._sampler.start(self.model.logits, samplers, masks)

    def collect(self) -> list[Drawn]:
        return self._sampler.collect()

    def close(self) -> None:
        try:
            if hasattr(self, "model"):
                self.model.close()
        finally:
            self.device.close()

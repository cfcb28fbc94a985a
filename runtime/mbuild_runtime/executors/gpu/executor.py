"""Runs steps on a GPU: upload the inputs, replay the bucket's graph, sample."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mbuild_plugins.gpu.launch import MAX_SEQUENCES
from mbuild_runtime import _core
from mbuild_runtime.errors import MbuildError, require_integer
from mbuild_runtime.executors.gpu.buckets import MAX_BATCH_TOKENS, Bucket, Layout
from mbuild_runtime.executors.gpu.cuda import Device
from mbuild_runtime.executors.gpu.direct import DirectForward
from mbuild_runtime.executors.gpu.encoder import GpuEncoder
from mbuild_runtime.executors.gpu.forward import Forward
from mbuild_runtime.executors.gpu.nccl import Communicator
from mbuild_runtime.executors.gpu.sampler import GpuSample, GpuSampler, SamplingState
from mbuild_runtime.executors.gpu.step_inputs import StepInputs
from mbuild_runtime.executors.gpu.target import GpuTarget
from mbuild_runtime.executors.gpu.tensorrt import TensorRtForward, import_plan_library
from mbuild_runtime.executors.gpu.weights import upload_weights
from mbuild_runtime.executors.interface import Limits
from mbuild_runtime.executors.kv_cache import KvGeometry
from mbuild_runtime.format.manifest import DECODER, ENCODER
from mbuild_runtime.format.program import Program
from mbuild_runtime.protocol.sampling_params import SamplingParams
from mbuild_runtime.utils.arrays import Floats, Mask

RESERVE_BYTES = 2**30
"""The memory left free beside the KV cache, for graphs and buffers that are made later."""


class GpuExecutor:
    """Runs the decoder on one GPU. Under tensor parallelism it is ready only after `connect`."""

    runs_ahead = True

    def __init__(
        self,
        target: GpuTarget,
        weights: Mapping[str, NDArray[np.uint8]],
        limits: Limits,
        *,
        tensorrt: bool = False,
        rank: int = 0,
    ) -> None:
        require_integer("on a GPU, max_num_seqs", limits.sequences, 1, MAX_SEQUENCES)
        trt = import_plan_library(target.folder, target.sku.name) if tensorrt else None
        spec, helpers = target.folder.spec, target.launches.helpers
        self.max_batch_tokens = min(limits.max_batch_tokens, MAX_BATCH_TOKENS)
        self.vocabulary, self._limits, self._geometry = spec.vocab_size, limits, KvGeometry(spec)
        self._graphs: dict[Bucket, Callable[[], None]] = {}
        self._communicator: Communicator | None = None
        self._rank, self._pool, self.pages = rank, 0, 0
        self._largest = largest = Bucket.largest(self.max_batch_tokens, limits.sequences)
        self.max_logit_rows = largest.sequences
        listed = self._geometry.max_pages(limits.context) * largest.sequences

        self.device = device = Device(target.gpu)
        self._opened: list[Forward] = []

        def open_forward(graph: str, layout: Layout) -> tuple[Program, Forward]:
            program = Program.read(target.files, graph)
            arrays = upload_weights(device, helpers, program, weights, rank)
            kind = partial(TensorRtForward, trt) if trt else DirectForward
            self._opened.append(kind(device, target, graph, program, arrays, layout))
            return program, self._opened[-1]

        try:
            device.load(target.launches.cubins, target.files)
            self._inputs = StepInputs(device, largest, len(self._geometry.windows), listed)
            _, self.model = open_forward(DECODER, self._inputs.layout)
            self.encoder = None
            if rank == 0:
                self._sampler = GpuSampler(device, helpers, largest.sequences, spec.vocab_size)
            if rank == 0 and spec.vision:
                self.encoder = GpuEncoder(device, spec.vision, partial(open_forward, ENCODER))
            if spec.tp == 1:
                self._start()
        except BaseException:
            self.close()
            raise

    def connect(self, communicator: Communicator) -> None:
        assert isinstance(self.model, DirectForward)
        self._communicator = self.model.communicator = communicator
        # NCCL takes its memory at the first collective of each kind and size, so those must come
        # before the pool takes the rest.
        for bucket in (Bucket(1, 1), self._largest):
            self._inputs.upload(_EMPTY_STEP, bucket, self._pool)
            self._broadcast_tokens_then(bucket, self.model.prepare(bucket))
        self.device.wait()
        self._start()

    def _start(self) -> None:
        for bucket in self._largest.and_smaller():
            if bucket.rows == bucket.sequences:
                self._inputs.upload(_EMPTY_STEP, bucket, self._pool)
                self._capture(bucket)
        self.device.wait()
        self.allocate_pool()

    def allocate_pool(self) -> None:
        spare = self.device.free_bytes() - RESERVE_BYTES - self._limits.later_bytes
        self.pages = self._geometry.pages(self._limits, spare)
        self._pool = self.device.allocate(self.pages * self._geometry.page_bytes, "the KV cache")

    def _capture(self, bucket: Bucket) -> None:
        enqueue = self.model.prepare(bucket)  # it may run the step, which is safe to repeat
        self._graphs[bucket] = self.device.capture(
            partial(self._broadcast_tokens_then, bucket, enqueue)
        )

    def _broadcast_tokens_then(self, bucket: Bucket, enqueue: Callable[[], None]) -> None:
        """Only rank 0 has the tokens that were sampled while this step was planned."""
        if self._communicator:
            self._communicator.broadcast(self._inputs.layout.arrays(bucket)["tokens"])
        enqueue()

    def sampler(self, prompt: Sequence[int], params: SamplingParams) -> SamplingState:
        return SamplingState(prompt, params, self.vocabulary)

    def upload(self, step: _core.Step, images: Floats | None = None) -> Bucket:
        tokens = step.tokens
        if max(tokens) >= self.vocabulary and any(
            self.vocabulary <= t < _core.IMAGE_TOKEN for t in tokens
        ):
            raise MbuildError("a token is outside the vocabulary")
        bucket = Bucket.of(len(tokens), len(step.requests), len(step.sample_rows))
        self.device.enter()
        self._inputs.upload(step, bucket, self._pool)
        if images is not None:
            self.device.upload(self.model.inputs["image_embeddings"], images)
        if self._rank == 0 and min(tokens) < 0:
            self._sampler.fill_in(self._inputs.layout.whole["tokens"].address, len(tokens))
        return bucket

    def forward(self, step: _core.Step, images: Floats | None = None) -> None:
        bucket = self.upload(step, images)
        if bucket not in self._graphs:
            self._capture(bucket)
        self._graphs[bucket]()

    def sample(
        self,
        samplers: Sequence[SamplingState],
        masks: Sequence[Mask],
        rows: Sequence[int] | None = None,
    ) -> None:
        self._sampler.start(self.model.result, samplers, masks, rows)

    def collect(self) -> list[GpuSample]:
        return self._sampler.collect()

    def close(self) -> None:
        try:
            while self._opened:
                self._opened.pop().close()
            if self._communicator:
                self.device.destroy_graphs()
                self._communicator.abort()
        finally:
            self.device.close()


_EMPTY_STEP = _core.Step(
    sequence_offsets=[0, 0],
    table_offsets=[0],
    tokens=[],
    positions=[],
    page_table=[],
    sample_rows=[],
)
"""A step of one sequence with no tokens, which reads and writes no page."""
